"""The device's noise is NumPy's, so a seed draws the same tokens on every worker."""

import numpy as np
import pytest
import torch

from kvbaton_core.engine.builtin.cuda import noise
from tests.support.gpus import DEVICE, HAS_GPU
from tests.support.replayed_cuda import numpy_noise


@pytest.mark.parametrize(("size", "rows"), [(1, 1), (151_936, 64) if HAS_GPU else (5000, 2)])
def test_it_is_numpys(size, rows):
    keys = [[position, 1, 2**64 - 1] for position in range(rows)]
    found = noise.DeviceNoise(size, torch.device(DEVICE))(keys)
    np.testing.assert_allclose(found.cpu(), numpy_noise(keys, size), rtol=1e-6)


@pytest.mark.skipif(HAS_GPU, reason="a GPU's many rows have such runs")
def test_a_run_of_tested_words_may_cross_lanes_and_rounds(monkeypatch):
    """Such runs are rare, so it looks for keys that have three tested words in a row, at each place in a round."""
    monkeypatch.setattr(noise, "_LANES", 2)
    sure, keys = noise._ziggurat()[1], {}
    for key in range(10**6):
        words = np.random.PCG64([key]).random_raw(4).view(np.uint32)
        tested = "".join(map(str, (words >> 9 >= sure[words >> 1 & 255]).astype(int)))
        if (start := tested.find("111")) in (1, 2, 3):
            keys[start] = [key]
        if len(keys) == 3:
            break
    assert len(keys) == 3
    found = noise.DeviceNoise(8, torch.device("cpu"))(list(keys.values()))
    np.testing.assert_allclose(found, numpy_noise(list(keys.values()), 8), rtol=1e-6)
