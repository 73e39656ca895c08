"""Finds this machine's NVIDIA GPUs, and what keeps torch or vLLM from using them."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import NamedTuple

_SMI_SECONDS = 30  # with persistence mode off, it starts each GPU first
_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_HIDDEN = ("", "-1")  # the usual values of CUDA_VISIBLE_DEVICES for no GPU at all


class Gpus(NamedTuple):
    memory: tuple[int, ...] = ()
    """The total of each GPU that torch can use."""
    error: str = ""
    """Why torch cannot use the GPUs that nvidia-smi lists."""
    warning: str = ""
    """Why nvidia-smi lists none. Machine images often have it on hosts with no GPU, so this is no error."""


class _Listing(NamedTuple):
    names: tuple[str, ...] = ()
    driver: str = ""
    failure: str = ""


def find_gpus() -> Gpus:
    """Returns the usable GPUs, or the reason that there are none unless the machine has none or they are hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in _HIDDEN or not shutil.which("nvidia-smi"):
        return Gpus()  # spares the seconds that importing torch takes
    listing, host = _ask_nvidia_smi(), socket.gethostname()
    memory, cause = _ask_torch(listing.driver)
    if memory:
        return Gpus(memory)
    if not listing.names:
        return Gpus(warning=f"{host} counts as having no GPU, since nvidia-smi {listing.failure}")
    return Gpus(
        error=f"torch cannot use the {', '.join(listing.names)} on {host}: {cause}. "
        "To run on the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string there"
    )


def triton_problem() -> str:
    """Returns what Triton lacks here and how to get it, or an empty string. It looks where Triton does.

    Triton compiles a C module for its first kernel, which under vLLM is after the weights have loaded.
    """
    lacking = []
    if "CC" in os.environ:
        if not shutil.which(os.environ["CC"]):
            return f"vLLM needs a C compiler for Triton, and CC is {os.environ['CC']!r}, which is not a program"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        lacking.append("a C compiler")
    if not (Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h").exists():
        lacking.append("Python's headers (Python.h)")
    if not lacking:
        return ""
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    command = f"dnf install gcc {python}-devel" if shutil.which("dnf") else f"apt-get install gcc {python}-dev"
    return f"vLLM needs {' and '.join(lacking)} for Triton; run `sudo {command}`"


def _ask_nvidia_smi() -> _Listing:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        return _Listing(failure=f"did not answer in {_SMI_SECONDS} s")
    except OSError as error:
        return _Listing(failure=f"cannot be run: {error.strerror}")
    if rows := re.findall(r"^(.+), (\d+\.[\d.]+)\s*$", done.stdout, re.MULTILINE):
        return _Listing(tuple(dict.fromkeys(name for name, _ in rows)), rows[0][1])
    said = " ".join((done.stdout + done.stderr).split())
    return _Listing(failure=f"says: {said}" if said else "lists none")


def _ask_torch(driver: str) -> tuple[tuple[int, ...], str]:
    """Returns each GPU's memory, or else none and the cause."""
    import torch

    with warnings.catch_warnings(record=True) as caught:  # torch tells why CUDA did not start in a warning
        warnings.simplefilter("always")
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            devices = [torch.cuda.get_device_properties(index) for index in range(count)]
        except RuntimeError as error:
            return (), _why_no_device(torch.__version__, torch.version.cuda, driver, str(error))
    if not devices:
        complaint = str(caught[0].message) if caught else ""
        return (), _why_no_device(torch.__version__, torch.version.cuda, driver, complaint)

    # CUDA starts on a GPU that is too old for this build, and only the first kernel fails.
    least = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    oldest = min(10 * device.major + device.minor for device in devices)
    if oldest < least:
        return (), (
            f"torch {torch.__version__} needs compute capability {least / 10}, and a GPU has {oldest / 10}; "
            "list only newer ones in CUDA_VISIBLE_DEVICES, or install a build of torch for an older CUDA"
        )
    return tuple(device.total_memory for device in devices), ""


def _why_no_device(torch_version: str, cuda_version: str | None, driver: str, complaint: str) -> str:
    if not cuda_version:
        return f"torch {torch_version} is built without CUDA; uninstall it, and install a CUDA build"
    least = _LEAST_DRIVER.get(int(cuda_version.partition(".")[0]), 0)
    if driver and int(driver.partition(".")[0]) < least:
        return f"the driver is {driver}, and torch's CUDA {cuda_version} needs {least} or later; upgrade the driver"
    if complaint:
        return complaint.strip().splitlines()[0].rstrip(".")
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES is {visible}, which names no GPU that CUDA finds"
    return f"CUDA {cuda_version} finds no device"
