"""Rounds weights to 8 bits, with one scale for each group of `GROUP` inputs."""

import torch
from torch import Tensor

from kvbaton_core.engine.builtin.cpu.support import GROUP

_LARGEST = 127
_BFLOAT16_STEP = 1 << 16  # in the bits of a float32


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whole numbers as [output, group, input], and bfloat16 scales as [output, group].

    A scale has so few bits that its products with them are exact in float32.
    """
    groups = matrix.float().view(len(matrix), -1, GROUP)
    exact = (groups.abs().amax(-1) / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    # Rounded up, so that the largest weight still fits.
    scales = ((exact.view(torch.int32) + _BFLOAT16_STEP - 1) & -_BFLOAT16_STEP).view(torch.float32)
    return (groups / scales[..., None]).round_().to(torch.int8), scales.bfloat16()
