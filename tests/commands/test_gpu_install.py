"""What `make serve` and `ray up` install, with stand-ins that log their arguments and install nothing."""

import shutil
import subprocess
import sys

import pytest

from tests.support.checkout import ROOT
from tests.support.programs import need_program, write_program

_TOOLS = ("sh", "bash", "env", "cat", "cksum", "dirname", "grep", "mkdir", "ln", "chmod", "touch")
PIP, KERNELS = "pip [vllm,nixl]", "vllm download-kernels"
BY_HAND = (
    "vLLM needs a C compiler and Python's headers for Triton. To get them, run: sudo apt-get install gcc python3.11-dev"
)


class Host:
    """A user who is not root, on a machine with a GPU, a compiler, and kvbaton without its extras."""

    def __init__(self, home, entry):
        self.home, self.bin, self._entry = home, home / "bin", entry
        self.checkout = home / ".kvbaton" / "src"
        self.venv = self.checkout / ".venv" if entry == "make serve" else home / ".kvbaton" / "venv"
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        for name in ("Makefile", "pyproject.toml", "constraints.txt", "deploy/host.sh"):
            shutil.copy(ROOT / name, self.checkout)
        self.bin.mkdir()
        for name in _TOOLS:
            (self.bin / name).symlink_to(shutil.which(name))
        for name in ("gcc", "redis-server", "flock"):
            write_program(self.bin / name, "")
        (home / "Python.h").touch()
        write_program(self.bin / "id", "echo 1000")
        write_program(self.bin / "sudo", "exit 1")
        write_program(self.bin / "apt-get", 'echo "apt-get $*" >>"$HOME/log"')
        write_program(self.bin / "nvidia-smi", "echo 'GPU 0: NVIDIA H100 (UUID: GPU-0)'")
        write_program(
            self.venv / "bin" / "pip",
            'case "$*" in *"["*) all=$*; echo "pip [${all##*[}" >>"$HOME/log"; exit "${PIP_STATUS:-0}" ;; esac',
        )
        write_program(self.venv / "bin" / "vllm", 'echo "vllm $*" >>"$HOME/log"; exit "${VLLM_STATUS:-0}"')
        write_program(self.venv / "bin" / "kvbaton", "")
        write_program(
            self.venv / "bin" / "python",
            'case "$*" in *torch*) exit "${TORCH_STATUS:-0}" ;;\n'
            '*include*) echo "$HOME" ;; *_version*) echo 3.11 ;; esac',
        )

    def run(self, *command, status=0, **variables):
        """Returns the calls that would have installed something for vLLM."""
        usual = [need_program("make"), "serve"] if self._entry == "make serve" else ["bash", "host.sh", "install"]
        (self.home / "log").write_text("")
        env = {"PATH": str(self.bin), "HOME": str(self.home)} | variables
        done = subprocess.run(command or usual, cwd=self.checkout, env=env, capture_output=True, text=True)
        self.lines = done.stdout.splitlines()
        assert bool(done.returncode) == bool(status), done.stdout + done.stderr
        return (self.home / "log").read_text().splitlines()


@pytest.fixture(params=["make serve", "ray up"])
def host(request, tmp_path):
    if sys.platform != "linux":
        pytest.skip("NVIDIA's driver is for Linux")
    return Host(tmp_path, request.param)


def test_a_gpu_gets_vllm_nixl_and_the_kernels_once_for_each_set_of_pins(host):
    assert (host.run(), host.run()) == ([PIP, KERNELS], [])
    (host.checkout / "constraints.txt").write_text("torch==99\n")
    assert host.run() == [PIP, KERNELS]


def test_nothing_is_installed_until_there_is_a_gpu_to_use(host):
    assert host.run(CUDA_VISIBLE_DEVICES="") == host.run(TORCH_STATUS="1") == []
    (host.bin / "nvidia-smi").rename(host.home / "nvidia-smi")
    assert host.run() == []
    write_program(host.bin / "nvidia-smi", "echo 'No devices were found'; exit 6")
    assert host.run() == []
    (host.home / "nvidia-smi").rename(host.bin / "nvidia-smi")
    assert host.run() == [PIP, KERNELS]


def test_a_failed_install_stops_the_start_but_missing_kernels_do_not(host):
    assert host.run(PIP_STATUS="1", status=1) == [PIP]
    assert host.run(VLLM_STATUS="1") == [PIP, KERNELS]
    assert host.lines[-1].endswith("bin/vllm download-kernels")


@pytest.mark.parametrize("absent", ["bin/gcc", "Python.h"])
def test_build_tools_are_installed_where_that_is_allowed_and_named_where_not(host, absent):
    (host.home / absent).unlink()
    assert (host.run(), host.lines.count(BY_HAND)) == ([PIP, KERNELS], 1)
    installed = ["apt-get update -qq", "apt-get install -y -qq gcc python3.11-dev"]
    write_program(host.bin / "sudo", '[ "$1" != -n ] || shift; exec "$@"')
    assert (host.run(SUDO="sudo"), BY_HAND in host.lines) == (installed, False)
    (host.bin / "sudo").unlink()
    write_program(host.bin / "id", "echo 0")
    assert (host.run(), BY_HAND in host.lines) == (installed, False)


def test_make_vllm_installs_with_no_gpu_as_for_an_image(tmp_path):
    host = Host(tmp_path, "make serve")
    (host.bin / "nvidia-smi").unlink()
    assert host.run(need_program("make"), "vllm") == [PIP, KERNELS]
