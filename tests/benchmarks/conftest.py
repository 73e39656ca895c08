import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def bench_model(tmp_path_factory):
    """The tiny model, with room for the token ids and the contexts that the benchmarks use."""
    folder = tmp_path_factory.mktemp("bench-model")
    return save_tiny_model(folder, vocab_size=32_768, hidden_size=128, max_position_embeddings=8192)
