"""`kvbaton serve` among the variables of Kubernetes, in cgroups, with a Redis that will not do, and with `--check`."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from redis import Redis

import kvbaton_core.registry
from kvbaton.bench.cluster import Cluster
from kvbaton.bench.server import RequestFailedError
from kvbaton.cluster.launch import remote
from kvbaton.cluster.launch.logs import open_log_folder
from kvbaton.cluster.redis_server import REGISTRY_COMMANDS, RedisServer, check_redis
from kvbaton.cluster.sizing import cgroups
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.connection import Connection
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import free_port, listen
from kvbaton_core.settings_loader import load_settings
from tests.support.commands import kvbaton
from tests.support.programs import missing

GB = 10**9
V1 = "1 0 0:1 {root} {folder} rw shared:1 - cgroup cgroup rw,cpu,cpuacct,memory"
V2 = "1 0 0:1 {root} {folder} rw - cgroup2 cgroup2 rw"
PERIOD = {"cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize("service", ["kvbaton", "kvbaton-head-svc", "kvbaton-http", "kvbaton-grpc", "kvbaton-redis"])
@pytest.mark.parametrize(("host", "protocol"), [("127.0.0.1", "tcp"), ("[::1]", "udp")])
def test_the_variables_of_a_kubernetes_service_change_nothing(monkeypatch, service, host, protocol):
    usual, url, port = load_settings(cluster="same"), f"{protocol}://{host}:80", f"PORT_80_{protocol.upper()}"
    variables = {"SERVICE_HOST": host, "SERVICE_PORT": "80", "SERVICE_PORT_WEB_UI": "80", "PORT": url, port: url}
    variables |= {f"{port}_PROTO": protocol, f"{port}_PORT": "80", f"{port}_ADDR": host}
    for name, value in variables.items():
        monkeypatch.setenv(f"{service.upper().replace('-', '_')}_{name}", value)
    assert load_settings(cluster="same") == usual


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("KVBATON_PORT", "8000", "unknown setting KVBATON_PORT"),
        ("KVBATON_HTP_PORT", "8000", "did you mean KVBATON_HTTP_PORT"),
        ("KVBATON_HTTP_PORT", "http://127.0.0.1:8000", "http_port should be a valid integer"),
        ("KVBATON_LOG_LEVEL", "loud", "log_level should be 'debug', 'info', 'warning' or 'error'"),
    ],
)
def test_a_mistake_that_resembles_them_is_still_refused(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=message):
        load_settings()


@pytest.fixture
def probe_in(tmp_path, monkeypatch):
    """Probes a large host from the cgroup /pod/app. `groups` has the files of each folder under the mount."""

    def probe(mount, groups, root="/"):
        (tmp_path / "mountinfo").write_text(mount.format(root=root, folder=tmp_path / "fs"))
        (tmp_path / "cgroup").write_text("3:cpu,cpuacct,memory:/pod/app\n" if mount == V1 else "0::/pod/app\n")
        for group, files in groups.items():
            (tmp_path / "fs" / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / "fs" / group / name).write_text(f"{value}\n")
        return Machine.probe()

    memory = psutil.virtual_memory()._replace(available=100 * GB)
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    return probe


@pytest.mark.parametrize(
    ("mount", "groups", "root", "cores"),
    [
        (V1, {"pod/app": {"cpu.cfs_quota_us": 100_000, **PERIOD}}, "/", 1),
        (V1, {"pod": {"cpu.cfs_quota_us": 390_000, **PERIOD}, "pod/app": {"cpu.cfs_quota_us": -1, **PERIOD}}, "/", 3),
        (V1, {"": {"cpu.cfs_quota_us": 200_000, **PERIOD}}, "/pod/app", 2),
        (V2, {"pod": {"cpu.max": "250000 100000"}, "pod/app": {"cpu.max": "800000 100000"}}, "/", 2),
        (V2, {"": {"cpu.max": "50000 100000"}}, "/", 1),
        (V2, {"pod/app": {"cpu.max": "max 100000"}, "other": {"cpu.max": "100000 100000"}}, "/", 64),
    ],
)
def test_cores_are_the_least_quota_rounded_down(probe_in, mount, groups, root, cores):
    assert probe_in(mount, groups, root).cores == cores


@pytest.mark.parametrize(
    ("mount", "pod", "app", "free"),
    [
        (V1, {"memory.limit_in_bytes": 8 * GB}, {"memory.limit_in_bytes": 2**63 - 4096}, 8),
        (V1, {}, {"memory.limit_in_bytes": 8 * GB, "memory.usage_in_bytes": 3 * GB}, 5),
        (V2, {"memory.max": 8 * GB, "memory.current": 7 * GB, "memory.stat": f"inactive_file {5 * GB}"}, {}, 6),
        (V2, {"memory.max": "max"}, {"memory.max": 8 * GB, "memory.high": 4 * GB}, 4),
        (V2, {"memory.max": "max"}, {"memory.max": 500 * GB}, 100),
    ],
)
def test_free_memory_is_the_least_that_any_group_has_left(probe_in, mount, pod, app, free):
    assert probe_in(mount, {"pod": pod, "pod/app": app}).free_memory == free * GB


@pytest.fixture
def start_redis(redis_program, tmp_path):
    @contextmanager
    def start(config):
        server = RedisServer(redis_program, tmp_path, ("127.0.0.1", free_port("127.0.0.1", 0, "")), "secret")
        server._config += config + "\n"
        with server:
            yield server.url

    return start


@pytest.mark.parametrize("info", ["", 'rename-command INFO ""'])
def test_a_redis_in_cluster_mode_is_refused(start_redis, info):
    with start_redis(f"cluster-enabled yes\ncluster-port {free_port('127.0.0.1', 0, '')}\n{info}") as url:
        Redis.from_url(url).execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        with pytest.raises(SetupError, match=r"cannot use Redis at .*: it runs in cluster mode"):
            check_redis(url, "c")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("replicaof 127.0.0.1 0", "it is a read-only replica"),
        ('replicaof 127.0.0.1 0\nrename-command INFO ""', "it is a read-only replica"),
        ('rename-command XADD ""', "it refuses XADD, .*unknown command"),
        ("user default on >secret ~* +@all -@scripting -watch", "it refuses EVAL, WATCH, .*no permissions"),
        ("user default on >secret ~kvbaton:v1:other:* +@all", r"it refuses SET, .* on kvbaton:v1:c:\*"),
    ],
)
def test_a_redis_that_cannot_run_the_registry_is_refused(start_redis, config, message):
    with start_redis(config) as url, pytest.raises(SetupError, match=message):
        check_redis(url, "c")


def test_a_redis_that_is_too_old_is_refused(redis_url, monkeypatch):
    monkeypatch.setattr(Redis, "info", lambda _: {"redis_version": "4.0.14"})
    with pytest.raises(SetupError, match=r"it is version 4\.0\.14, and kvbaton needs 5 or later"):
        check_redis(redis_url, "c")


def test_a_user_with_just_the_registrys_commands_passes_and_nothing_is_left(start_redis):
    commands = " ".join(f"+{command.split()[0]}" for command in REGISTRY_COMMANDS)
    with start_redis(f"user default on >secret ~kvbaton:v1:c:* {commands} +ping +dbsize") as url:
        check_redis(url, "c")
        assert Redis.from_url(url, protocol=2).dbsize() == 0


def test_every_command_of_the_registry_is_tried(redis_url):
    code = "".join(path.read_text() for path in Path(kvbaton_core.registry.__file__).parent.glob("*redis*.py"))
    names = re.findall(r"redis\.p?call\('(\w+)'", code) + re.findall(r"(?:redis|batch|write|\))\.(\w+)\(", code)
    used = {name.upper() for name in names} & {name.upper() for name in Redis.from_url(redis_url, protocol=2).command()}
    assert {"XADD", "ZPOPMIN"} <= used
    assert used - {command.split()[0] for command in REGISTRY_COMMANDS} == set()


@pytest.fixture
def check(tiny_model, monkeypatch):
    async def check(*flags, model=tiny_model):
        return await kvbaton("serve", "--check", "--grpc-port", 0, "--http-port", 0, "--model", model, *flags)

    serve = sys.modules["kvbaton.cli.serve"]
    monkeypatch.setattr(serve, "_on_stop_signals", lambda _: None)  # it runs on a thread of pytest's process
    monkeypatch.setattr(serve, "calm_collector", lambda: None)
    monkeypatch.setattr(Machine, "probe", lambda: Machine(cores=2, free_memory=8 * GB))
    return check


async def test_flags_that_do_not_contradict_each_other_may_be_repeated(check):
    with listen("127.0.0.1", 0, "") as taken:
        output = await check("--decode", 2, "--decode", 2, "--http-port", taken.getsockname()[1], "--http-port", 0)
    assert output.endswith("The settings are in order\n")


async def test_a_check_that_finds_nothing_makes_no_file(check, tmp_path):
    output = await check("--log-dir", tmp_path / "logs", "--log-level", "DEBUG", "--api-key-file", tmp_path / "keys")
    assert (output.endswith("The settings are in order\n"), list(tmp_path.iterdir())) == (True, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=other"], "--model is given 2 times, and takes one value"),
        (["--decode", 1, "--decode", 2], "--decode is given 2 times"),
        (["--http-port", 8001, "--http-port", 8002], "--http-port is given 2 times"),
        (["--config", "a", "--config", "b"], "--config is given 2 times"),
        (["--log-dir", "/dev/null/logs"], "log_dir /dev/null/logs cannot be used: /dev/null is not a folder"),
        (["--log-dir", "logs", "--ray-address", "auto"], "on a deployed cluster it must start with / or ~/"),
        (["--log-stdout", "--ray-address", "auto"], "follow the files in log_dir"),
        (["--kv-cache", "100TB"], "too little memory"),
        (["--engine", "vllm", "--prefill-gpus", 3, "--decode-gpus", 4], "pools cannot pair"),
    ],
)
async def test_a_check_names_the_cause(check, flags, message):
    with pytest.raises(SetupError, match=message):
        await check(*flags)


@pytest.mark.parametrize(
    ("name", "length"),
    [("model.safetensors", 0), ("model.safetensors", 100), ("model.safetensors", -1), ("tokenizer.json", -9)],
)
async def test_a_check_finds_a_file_that_was_cut_short(check, tiny_model, tmp_path, name, length):
    path = shutil.copytree(tiny_model, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SetupError, match=f"cannot read {path}"):
        await check(model=path.parent)


async def test_a_check_of_settings_for_gpus_elsewhere_says_what_it_left_out(check):
    flags = ["--engine", "vllm", "--transport", "nixl", "--decode-gpus", 4, "--kv-store", "/dev/null/kv"]
    output = await check(*flags, "--tenant-file", "/etc/elsewhere.yaml")
    assert "Not checked: tenant_file (/etc/elsewhere.yaml is not on this machine)" in output
    assert re.search(r"Not checked: the fit .*the workers take 5 GPUs, and this machine has 0", output)
    assert output.endswith("in order, as far as they could be checked\n")
    assert "Not checked: the model (there is no model folder at /data/70b)" in await check(*flags, model="/data/70b")


async def test_a_check_beside_a_running_cluster_says_what_it_left_out(check, monkeypatch):
    busy = replace(Machine.probe(), free_memory=GB)
    monkeypatch.setattr(Machine, "probe", lambda: busy)
    with listen("127.0.0.1", 0, "") as taken:
        output = await check("--http-port", taken.getsockname()[1])
    assert re.findall(r"Not checked: that (.*) will be free", output) == ["--http-port", "enough memory"]


async def test_a_profile_needs_only_the_secret_on_a_cluster_with_keys(start_cluster, monkeypatch):
    address = (await start_cluster("decode", api_key="a-key")).router.record.grpc
    async with Cluster(Connection.to(address, None, None)) as cluster, cluster.pinned("colocated"):
        assert (await cluster.generate([1, 2, 3], 4)).output_tokens == 4
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another cluster's")
    async with Cluster(Connection.to(address, None, None)) as cluster:
        with pytest.raises(RequestFailedError, match="UNAUTHENTICATED"):
            await cluster.generate([1, 2, 3], 4)


def test_a_ray_head_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(remote, "_CONNECT_SECONDS", 0.1)
    with listen("127.0.0.1", 0, "") as silent, pytest.raises(SetupError, match=r"cannot join Ray at .*: timed out"):
        remote.take_down(load_settings(ray_address=f"127.0.0.1:{silent.getsockname()[1]}"), print)


def test_only_a_log_folder_that_was_named_must_be_writable(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    open_log_folder(load_settings(), (said := []).append)
    assert said == ["Warning: no logs can be kept in /dev/null/kvbaton/logs: Not a directory; set --log-dir"]
    with pytest.raises(SetupError, match="log_dir /dev/null/logs cannot be used: Not a directory"):
        open_log_folder(load_settings(log_dir="/dev/null/logs"), print)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("size=64k", "is full: 65.5 kB is free"),
        pytest.param("nr_inodes=9", "is full: it has inodes for", marks=pytest.mark.slow),
        pytest.param("ro", "Read-only", marks=pytest.mark.slow),
    ],
)
def test_a_temporary_folder_with_no_room_is_one_line(tiny_model, tmp_path, options, message):
    if sys.platform != "linux" or os.geteuid():
        missing("mounting takes root, on Linux")
    code = "import sys, pathlib, kvbaton.cli, kvbaton.cluster.launch.run_folder as module\n"
    code += "module.PARENT = pathlib.Path(sys.argv.pop()); kvbaton.cli.main()"
    serve = [sys.executable, "-c", code, "serve", "--grpc-port=0", "--http-port=0", "--model", tiny_model, tmp_path]
    command = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {options} full "$0" && exec "$@"', tmp_path]
    done = subprocess.run([*command, *serve], capture_output=True, text=True, timeout=120)
    assert re.fullmatch(f"error: the temporary folder {tmp_path} .*{message}.*\n", done.stderr)
