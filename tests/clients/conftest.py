"""One live split cluster of SmolLM2, and the environment that holds other projects' clients."""

import pytest

from tests.support.checkout import ROOT
from tests.support.models import REAL_MODEL, downloaded
from tests.support.programs import missing
from tests.support.served import Served


@pytest.fixture(scope="session")
def clients_python():
    """The Python of `.venv-clients`."""
    if not (ROOT / ".venv-clients/installed").exists():
        missing("the clients are not installed; `make test-clients` installs them")
    return ROOT / ".venv-clients/bin/python"


@pytest.fixture(scope="session")
def served(redis_url):
    downloaded()
    with Served(REAL_MODEL, redis_url=redis_url, placement="split", kv_cache="512MiB") as served:
        yield served


@pytest.fixture(scope="session")
def base_url(served):
    return f"http://{served.http_address}"
