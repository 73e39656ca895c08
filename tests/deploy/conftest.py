"""Three test hosts, a model hub and an operator. Each module gets its own."""

import os
import sys

import pytest

from tests.deploy.hosts import OUTSIDE, Lab
from tests.deploy.operator import Operator, lend_packages
from tests.support.mock_hub import MockHub
from tests.support.models import Reference, save_tiny_model
from tests.support.programs import missing

HUB_TOKEN = "hf_only_the_head_has_this"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if sys.platform != "linux" or os.geteuid():
        missing("making hosts takes root, on Linux")
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab.open()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of a shape that the CPU kernels leave to PyTorch. Compiling them on each host would double the time."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), intermediate_size=100)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def hub(lab, model):
    with MockHub(model, OUTSIDE, HUB_TOKEN) as hub:
        yield hub


@pytest.fixture(scope="module")
def hosts(lab, hub):
    hosts = [lab.add_host(number) for number in (1, 2, 3)]
    for host in hosts:  # each takes all the cores for its own, so their idle threads must not spin
        lend_packages(host, {"HF_ENDPOINT": hub.url, "OMP_WAIT_POLICY": "passive"})
    with (hosts[0].home / ".bashrc").open("a") as file:
        print(f"export HF_TOKEN={HUB_TOKEN}", file=file)
    return hosts


@pytest.fixture(scope="module")
def operator(lab, hosts):
    return Operator(lab, hosts[0], hosts[1:])
