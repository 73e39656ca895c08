"""The temporary folder of one `kvbaton serve`, and the removal of all that it leaves, even if it is killed outright.

`serve` holds a lock on a file there for as long as it lives, so a folder whose lock is free is abandoned. The
file names the cluster's KV tier in shared memory. Each of Ray's processes has the folder's path in its environment.

This file also runs by itself, as the process that cleans up after `serve`, so it imports nothing of kvbaton.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

PARENT = Path("/tmp")  # not $TMPDIR: on macOS that is too long a path for Ray's sockets
_PREFIX = "kvbaton-"
_LOCK = "kvbaton-serve.run-lock"  # a name that no folder of the user's own would hold
_VARIABLE = "_KVBATON_RUN_FOLDER"
_END_SECONDS = 3
# Once the others are gone, these store their last output or free their shared memory, and end.
_END_BY_THEMSELVES = ("kvbaton_core.logs.output", "multiprocessing.resource_tracker")


@contextlib.contextmanager
def run_folder(host_tier: Path | None) -> Iterator[Path]:
    """Yields a new folder. Afterwards it is removed with the tier, and the processes that are marked with it end."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=PARENT))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        lock = stack.enter_context((folder / "new-lock").open("wb", buffering=0))
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.write(os.fsencode(host_tier or ""))
        (folder / "new-lock").rename(folder / _LOCK)  # only now, or another start could find it free
        command = [sys.executable, "-P", __file__, str(folder)]
        cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
        stack.callback(cleaner.communicate)
        stack.callback(cleaner.kill)
        stack.callback(clear, folder)
        yield folder


def marks(folder: Path) -> dict[str, str]:
    """Returns the variables that mark a process as this folder's. The second keeps its title from overwriting them."""
    return {_VARIABLE: str(folder), "SPT_NOENV": "1"}


def clear_abandoned() -> None:
    """Clears what this user's clusters left when they were killed together with their cleaners."""
    for folder in _own_folders():
        if not _is_in_use(folder):
            clear(folder)


def clear(folder: Path) -> None:
    """Ends the folder's processes, and removes it and its tier, unless a live cluster has that too."""
    _kill([process for process in marked_processes(folder) if not _ends_by_itself(process)])
    _wait(marked_processes(folder))
    _kill(marked_processes(folder))
    in_use = [_host_tier(other) for other in _own_folders() if other != folder and _is_in_use(other)]
    if (tier := _host_tier(folder)) and tier not in in_use:
        shutil.rmtree(tier, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _own_folders() -> Iterator[Path]:
    for folder in PARENT.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it may be anyone's, or have just been removed
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and (folder / _LOCK).is_file():
                yield folder


def _is_in_use(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def _host_tier(folder: Path) -> str:
    """Returns the path that the lock names, if it is a tier's."""
    with contextlib.suppress(OSError):
        if Path(named := os.fsdecode((folder / _LOCK).read_bytes())).match(f"/dev/shm/{_PREFIX}*"):
            return named
    return ""


def marked_processes(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(_VARIABLE) == str(folder):
                found.append(process)
    return found


def _ends_by_itself(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _END_BY_THEMSELVES)
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _wait(processes)


def _wait(processes: list[psutil.Process]) -> None:
    """Waits a short time for them to end. Unlike `psutil.wait_procs`, it does not wait for a zombie to be reaped."""
    deadline = time.monotonic() + _END_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


if __name__ == "__main__":
    sys.stdin.read()  # which ends when `serve` does
    clear(Path(sys.argv[1]))
