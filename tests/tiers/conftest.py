import secrets
import shutil
from functools import partial

import pytest

from kvbaton_core.tiers.folder import host_path


@pytest.fixture(autouse=True)
def quick_index(monkeypatch):
    """These tests wait for the index again and again."""
    monkeypatch.setattr("kvbaton_core.tiers.tier._SYNC_SECONDS", 0.03)
    monkeypatch.setattr("router.workers.directory._REFRESH_SECONDS", 0.03)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "kv store"


@pytest.fixture
def cluster_name():
    """A name for a cluster, whose tier in host memory is removed afterwards. Ask for it before `start_cluster`."""
    yield (name := f"test-{secrets.token_hex(4)}")
    shutil.rmtree(host_path(name), ignore_errors=True)


@pytest.fixture
def start(store, start_cluster):
    """Starts clusters as `start_cluster` does, all on one store."""
    return partial(start_cluster, kv_store=str(store))
