from functools import partial

import pytest

from tests.router.insight.operated import Operated
from tests.support.engines import make_engine, prompt_of, run_alone


@pytest.fixture(scope="session")
def compiled_kernels(tiny_model):
    """Or the first request of a run would be slow for a reason that its test has not chosen."""
    run_alone(make_engine(tiny_model), prompt_of(100, "first"), max_tokens=2)


@pytest.fixture
def operate(start_cluster, monkeypatch, compiled_kernels):
    return partial(Operated.start, start_cluster, monkeypatch)
