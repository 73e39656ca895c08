"""A rollout of the working tree over a cluster that runs the last release, and the hand-back when it fails."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import venv

import pytest

from kvbaton import Client
from kvbaton_core.rpc.network import free_port
from tests.support.checkout import ROOT, copy_checkout
from tests.support.programs import missing, need_program
from tests.support.traffic import Traffic
from tests.support.waiting import soon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
RELEASE = "b958e3f"
SCALED_POOLS = {"prefill": 1, "decode": 1}  # the settings say 0 and 2
_RUN_RAY = """
import os, pathlib, sys
from kvbaton.cluster.local_ray import private_ray
with private_ray(pathlib.Path(sys.argv[1]), os.environ["RAY_AUTH_TOKEN"]):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


class Cluster:
    """A cluster on a private Ray, and the `kvbaton` command of any source tree to run against it."""

    def __init__(self, python, ray_address, **settings):
        self.address = f"127.0.0.1:{free_port('127.0.0.1', 0, '')}"
        settings |= {"ray_address": ray_address, "address": self.address, "grpc_port": self.address.partition(":")[2]}
        settings |= {"http_port": 0, "redis_port": free_port("127.0.0.1", 0, ""), "prefill": 0, "decode": 2}
        settings |= {"engine": "builtin", "dtype": "float32", "kernels": False, "placement": "split"}
        self._python = python
        self._env = {f"KVBATON_{name.upper()}": str(value) for name, value in settings.items()}
        self._env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # all on loopback

    def run(self, tree, *arguments):
        command, env = [self._python, "-m", "kvbaton", *arguments], os.environ | self._env | {"PYTHONPATH": str(tree)}
        return subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    archive = subprocess.run([need_program("git"), "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"this clone lacks the commit {RELEASE}")
    tree = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], cwd=tree, input=archive.stdout, check=True)
    return tree


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Has this environment's packages, but not its editable kvbaton, which would lend each release missing modules."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # nested .pth files are not read
    return folder / "bin" / "python"


@pytest.fixture
def ray_address(python):
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": ""}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # pytest's path is too long for Ray's sockets
        subprocess.Popen([python, "-c", _RUN_RAY, folder], text=True, **options) as ray,
    ):
        yield ray.stdout.readline().strip()


@pytest.fixture
def cluster(python, ray_address, released, tiny_model, redis_program, transport):
    """Runs the release, with pool sizes that its own `scale` has stored."""
    cluster = Cluster(python, ray_address, model=tiny_model, transport=transport)
    for arguments in (["serve"], ["scale", "--prefill", "1", "--decode", "1"]):
        done = cluster.run(released, *arguments)
        assert done.returncode == 0, done.stderr
    return cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def code_versions(client):
    """Returns the code version of each router and worker, draining ones included."""
    status = client.status()
    return [process["version"].rpartition(".")[0] for process in status["routers"] + status["workers"]]


def assert_kv_crossed_releases(traffic):
    """Some requests paired a worker from before the rollout with a later one, and none of them recomputed its KV."""
    first = {traffic.timings[0].prefill_worker, traffic.timings[0].decode_worker}
    split = [timings for timings in traffic.timings if timings.placement == "split"]
    mixed = [timings for timings in split if (timings.prefill_worker in first) != (timings.decode_worker in first)]
    assert {timings.recomputed_n for timings in mixed} == {0}


def assert_serves_split_with_the_scaled_pools(client, traffic):
    status = client.status()
    assert (status["pools"], status["problems"]) == (SCALED_POOLS, [])
    assert sorted(worker["role"] for worker in status["workers"]) == ["decode", "prefill"]
    assert (traffic.timings[-1].placement, traffic.timings[-1].recomputed_n) == ("split", 0)


@pytest.mark.parametrize("transport", ["grpc"])
def test_a_rollout_fails_no_stream_and_keeps_the_pool_sizes(cluster, client, reference, tmp_path):
    (old,) = set(code_versions(client))
    with Traffic(client, reference) as traffic:
        done = cluster.run(ROOT, "serve")
    assert (done.returncode, done.stderr) == (0, "")
    soon(lambda: old not in code_versions(client))
    assert (len(code_versions(client)), len(set(code_versions(client)))) == (3, 1)
    assert_serves_split_with_the_scaled_pools(client, traffic)
    assert_kv_crossed_releases(traffic)

    workers = {worker["id"] for worker in client.status()["workers"]}
    (template := tmp_path / "bare.jinja").write_text("{{ messages[0].content }}")
    with Traffic(client, reference):
        names = ["--served-model-name", "first", "--served-model-name", "second"]
        done = cluster.run(ROOT, "serve", *names, "--chat-template", template)
    assert (done.returncode, done.stderr) == (0, "")
    soon(lambda: len(client.status()["routers"]) == 1)
    assert [(model.name, model.aliases) for model in client.list_models()] == [("first", ["second"])]
    assert client.tokenize([{"role": "user", "content": "Hi"}]) == list(b"Hi")
    assert {worker["id"] for worker in client.status()["workers"]} == workers


@pytest.mark.parametrize("transport", ["ray"])  # over which workers, too, hold handles to the other release's actors
def test_a_rollout_that_fails_half_way_hands_back_to_the_release(cluster, client, reference, released, tmp_path):
    before = code_versions(client)
    broken = copy_checkout(shutil.copytree(released, tmp_path / "broken"))  # like `ray up`, which deletes no old file
    with (broken / "kvbaton" / "worker" / "server.py").open("a") as source:  # only the first worker can import it
        print(f"open({str(tmp_path / 'imported')!r}, 'x').close()", file=source)
    with Traffic(client, reference) as traffic:
        done = cluster.run(broken, "serve")
    assert "Started the router" in done.stdout.partition("The rollout stops")[0]
    assert (done.returncode, "FileExistsError" in done.stderr) == (1, True), done.stderr
    assert " died" not in done.stdout
    assert done.stderr.endswith("; the cluster is back on the earlier release\n")
    soon(lambda: code_versions(client) == before)
    assert_serves_split_with_the_scaled_pools(client, traffic)
    assert_kv_crossed_releases(traffic)
    done = cluster.run(ROOT, "stop")
    assert (done.stdout, done.stderr) == ("Stopped 5 processes\n", "")
