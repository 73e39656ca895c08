"""Starting on a machine with NVIDIA GPUs, played by stand-ins for nvidia-smi and for torch's CUDA calls."""

import asyncio
import sys
import sysconfig
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvbaton.checkup import check_machine
from kvbaton.cluster.control import hosts
from kvbaton.cluster.control.assignment import Host, assign_hosts
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.launch.preflight import check_local_cluster, prepare_release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.settings_loader import load_settings
from tests.support.programs import write_program
from tests.support.served import refusal

GB = 10**9
CPU = Machine(cores=8, free_memory=60 * GB)
GPU = replace(CPU, gpu_memory=(80 * GB,) * 2, has_vllm=True)
BROKEN = replace(CPU, gpu_error="torch cannot use the H100")


def nvidia_smi(folder, driver="580.65.06"):
    write_program(folder / "nvidia-smi", f"echo 'NVIDIA H100, {driver}'; echo 'NVIDIA H100, {driver}'")


def stand_in_torch(cuda="13.0", capabilities=(), warning=None, error=None):
    def is_available():
        if warning:
            warnings.warn(warning, stacklevel=1)
        return bool(capabilities)

    def get_device_properties(index):
        if error:
            raise RuntimeError(error)
        return SimpleNamespace(major=capabilities[index] // 10, minor=capabilities[index] % 10, total_memory=80 * GB)

    calls = SimpleNamespace(is_available=is_available, get_device_properties=get_device_properties)
    calls.device_count, calls.get_arch_list = lambda: len(capabilities), lambda: ["sm_100", "sm_75", "sm_90a"]
    return SimpleNamespace(__version__="2.13.0", version=SimpleNamespace(cuda=cuda), cuda=calls)


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Probes a machine whose only programs, and only Python header, are those in `tmp_path`."""
    nvidia_smi(tmp_path)
    write_program(tmp_path / "gcc", "")
    (tmp_path / "Python.h").touch()
    for name in ("CUDA_VISIBLE_DEVICES", "CC"):
        monkeypatch.delenv(name, raising=False)

    def probe(**torch):
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path))
            patch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
            patch.setitem(sys.modules, "torch", stand_in_torch(**torch))
            return replace(Machine.probe(), free_memory=60 * GB, has_vllm=True)

    return probe


@pytest.fixture
def start(tiny_model):
    """Makes the checks that come before any weights are fetched. Returns the release and what was said."""

    def start(machine):
        said, settings = [], Settings(model=str(tiny_model), grpc_port=0, http_port=0)
        return check_local_cluster(settings, machine, said.append), "\n".join(said)

    return start


@pytest.fixture
def draw(tiny_model):
    def draw(machines, progress=print, **flags):
        settings = load_settings(model=str(tiny_model), **flags)
        return prepare_release(settings, Credentials("secret", {}, None, None), machines, progress)

    return draw


def grades(machine, **settings):
    return {check.name: check.grade for check in check_machine(Settings(grpc_port=0, http_port=0, **settings), machine)}


def test_gpus_that_work_run_vllm(probe, start):
    machine = probe(capabilities=(90, 75))
    assert (machine.gpu_memory, start(machine)[0].settings.engine) == ((80 * GB,) * 2, "vllm")


@pytest.mark.parametrize(
    ("driver", "torch", "cause"),
    [
        ("570.86.15", {"warning": "too old"}, "the driver is 570.86.15, and torch's CUDA 13.0 needs 580 or later"),
        ("570.86.15", {"cuda": "12.9"}, "CUDA 12.9 finds no device"),
        ("580.65.06", {"cuda": None}, "torch 2.13.0 is built without CUDA"),
        ("580.65.06", {"warning": "Error 802: system not yet initialized\nat c10"}, "Error 802: system not yet"),
        ("580.65.06", {"capabilities": (90,), "error": "CUDA error: device busy"}, "CUDA error: device busy"),
        ("580.65.06", {"capabilities": (90, 70)}, "torch 2.13.0 needs compute capability 7.5, and a GPU has 7.0"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_an_error_with_the_cause(probe, start, tmp_path, driver, torch, cause):
    nvidia_smi(tmp_path, driver)
    machine = probe(**torch)
    with pytest.raises(SetupError, match=f"^torch cannot use the NVIDIA H100 on .+: {cause}.* CUDA_VISIBLE_DEVICES to"):
        start(machine)
    assert grades(machine)["devices"] == "fail"


def test_a_list_of_devices_that_names_none_is_an_error(probe, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES is 7, which names no GPU" in probe().gpu_error


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hidden_gpus_mean_the_cpu_on_purpose(probe, start, monkeypatch, hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    release, said = start(probe(cuda=None))
    assert (release.settings.engine, "GPU" in said) == ("builtin", False)


def test_an_nvidia_smi_that_fails_is_quoted_and_the_cpu_serves(probe, start, tmp_path):
    write_program(tmp_path / "nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    release, said = start(machine := probe())
    assert "counts as having no GPU, since nvidia-smi says: Failed to initialize NVML" in said
    assert (release.on_gpus, grades(machine)["devices"]) == (False, "warn")


def test_serve_refuses_in_one_line_with_the_real_torch(tiny_model, tmp_path):
    nvidia_smi(tmp_path, "470.57.02")
    env = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "99"}  # so that a real GPU changes nothing
    line = refusal("--check", "--model", tiny_model, env=env)
    assert line.startswith("error: torch cannot use the NVIDIA H100 on ")


def test_a_broken_host_stops_a_deployment_only_if_workers_would_run_on_a_cpu(draw):
    with pytest.raises(SetupError, match="torch cannot use the H100"):
        draw([CPU, BROKEN])
    both = [Host("a", "10.0.0.1", "good", GPU), Host("b", "10.0.0.2", "broken", BROKEN)]
    assert {
        assignment.host.name for assignment in assign_hosts(draw([GPU, BROKEN]), both, [], ["prefill", "decode"])
    } == {"good"}
    with pytest.raises(SetupError, match="torch cannot use the H100"):
        assign_hosts(draw([GPU, BROKEN], engine="builtin", decode_hosts="broken"), both, [], ["decode"])


@pytest.mark.parametrize(
    ("machine", "ray_gpus", "error", "line"),
    [
        (BROKEN, 2, BROKEN.gpu_error, "Warning: torch cannot use the H100"),
        (BROKEN, 0, "", "Warning: torch cannot use the H100"),
        (GPU, 0, "", "Ray offers 0 of the 2 GPUs on 10.0.0.2"),
        (replace(CPU, gpu_warning="nvidia-smi lists none"), 0, "", "Warning: nvidia-smi lists none"),
    ],
)
async def test_a_host_whose_gpus_go_unused_is_named(monkeypatch, machine, ray_gpus, error, line):
    node = {"NodeID": "id", "NodeManagerAddress": "10.0.0.2", "NodeManagerHostname": "host", "Labels": {}}
    node["Resources"] = {"GPU": ray_gpus, "node:__internal_head__": 1}
    probe = SimpleNamespace(probe=SimpleNamespace(remote=lambda: asyncio.sleep(0, machine)))
    monkeypatch.setattr(hosts.ray, "nodes", lambda: [node | {"Alive": True}])
    monkeypatch.setattr(hosts, "spawn", lambda *_: probe)
    monkeypatch.setattr(hosts.ray, "kill", lambda _: None)
    (host,) = await hosts.probe_hosts({}, (said := []).append)
    assert (host.machine.gpu_memory, host.machine.gpu_error, said) == ((), error, [line])


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        (["gcc"], "a C compiler for Triton"),
        (["Python.h"], r"Python's headers \(Python.h\) for Triton"),
        (["gcc", "Python.h"], "a C compiler and Python's headers"),
    ],
)
def test_what_triton_lacks_is_found_before_the_weights_load(probe, start, tmp_path, absent, message):
    for name in absent:
        (tmp_path / name).unlink()
    machine = probe(capabilities=(90, 90))
    with pytest.raises(SetupError, match=rf"vLLM needs {message}.*`sudo apt-get install gcc python3\.\d+-dev`"):
        start(machine)
    assert (grades(machine)["engine"], grades(machine, engine="builtin")["engine"]) == ("fail", "ok")


def test_the_compiler_may_be_clang_or_what_cc_names(probe, tmp_path, monkeypatch):
    (tmp_path / "gcc").rename(tmp_path / "clang")
    assert probe(capabilities=(90,)).triton_problem == ""
    monkeypatch.setenv("CC", "gcc-99")
    assert "CC is 'gcc-99', which is not a program" in probe(capabilities=(90,)).triton_problem


@pytest.mark.parametrize(
    ("machines", "flags", "targets", "line"),
    [
        ([CPU], {}, (3, 0.1), None),
        ([CPU, GPU], {}, (2, 0.05), "ttft is 2 s and tpot is 50 ms"),
        ([GPU], {"ttft": "3s"}, (3, 0.05), "tpot is 50 ms"),
        ([GPU], {"tpot": "100ms", "workers": "2", "ray_address": "auto"}, (2, 0.1), "ttft is 2 s"),
        ([GPU], {"ttft": "3s", "tpot": "100ms"}, (3, 0.1), None),
    ],
)
def test_targets_that_are_not_set_suit_the_device(draw, machines, flags, targets, line):
    settings = draw(machines, (said := []).append, **flags).settings
    assert (settings.ttft, settings.tpot) == targets
    assert [each for each in said if "default" in each] == [f"On GPUs, by default, {line}"] * bool(line)


def test_a_target_from_a_file_or_a_variable_wins_too(draw, tmp_path, monkeypatch):
    (tmp_path / "settings.yaml").write_text("ttft: 3\ntpot:\n")
    from_file = draw([GPU], config=tmp_path / "settings.yaml").settings
    monkeypatch.setenv("KVBATON_TPOT", "0.1")
    from_variable = draw([GPU]).settings
    assert [(each.ttft, each.tpot) for each in (from_file, from_variable)] == [(3, 0.05), (2, 0.1)]
