"""Checks the settings of the KV tiers against the model, the hosts and the file system. It creates nothing."""

import os
import tempfile
from pathlib import Path
from typing import Any

from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.page_files import file_bytes
from kvbaton_core.kv_config import why_no_tiers
from kvbaton_core.settings import Settings
from kvbaton_core.sizes import size
from kvbaton_core.tiers.folder import HOST_MEMORY, Folder


def with_local_store(settings: Settings) -> Settings:
    """Returns the settings with `kv_store` as an absolute path, having checked that workers can write there."""
    if not settings.kv_store:
        return settings
    store = Path(os.path.expanduser(settings.kv_store))  # noqa: PTH111 - Path's own raises for an unknown user
    if str(store).startswith("~"):
        raise SetupError(f"kv_store is {store}, but there is no such user")
    store = store.absolute()
    try:
        check_could_write(Folder(store).path)
    except OSError as error:
        raise SetupError(f"kv_store {store} cannot be used: {error.strerror}") from None
    return settings.model_copy(update={"kv_store": str(store)})


def check_could_write(folder: Path) -> None:
    """Raises `OSError` unless this user could make the folder and write there. It makes nothing."""
    nearest = next(path for path in (folder, *folder.parents) if path.is_symlink() or path.exists())
    if not nearest.is_dir():
        raise OSError(0, f"{nearest} is not a folder")
    try:
        tempfile.TemporaryFile(dir=nearest).close()  # it has no name; the permissions alone would tell root nothing
    except OSError as error:
        raise OSError(0, f"this user cannot write to {nearest} ({error.strerror})") from None


def check_store_path(settings: Settings) -> None:
    """Raises if the store would depend on each process's working directory."""
    if settings.kv_store and not settings.kv_store.startswith(("/", "~/")):
        raise SetupError(f"kv_store is {settings.kv_store}, but on a deployed cluster it must start with / or ~/")


def check_model_for_tiers(settings: Settings, config: dict[str, Any]) -> None:
    if settings.has_tiers and (reason := why_no_tiers(settings, config)):
        raise SetupError(f"kv_host_cache and kv_store cannot keep this model's KV: {reason}")


def check_tier_sizes(settings: Settings, page_bytes: int, machine: Machine) -> None:
    """Raises if a tier cannot hold one page, or if the machine's shared memory cannot hold its tier."""
    least = file_bytes(1, page_bytes, shards=1)
    for name in ("kv_host_cache", "kv_store_size"):
        if (limit := getattr(settings, name)) and limit < least:
            raise SetupError(f"{name} is {limit:d} bytes, but one page takes {least}; write a size such as 20GB")
    if not settings.kv_host_cache:
        return
    if not machine.shared_memory:
        raise SetupError(f"kv_host_cache needs {HOST_MEMORY}, which this machine does not have; use kv_store")
    if settings.kv_host_cache > machine.shared_memory:
        raise SetupError(
            f"kv_host_cache is {size(settings.kv_host_cache)}, but {HOST_MEMORY} holds {size(machine.shared_memory)}; "
            "lower it, or enlarge that: in Docker with --shm-size, elsewhere with `mount -o remount,size=SIZE`"
        )


def describe_tiers(settings: Settings) -> str:
    """Returns the tiers that are on, or nothing."""
    host = settings.kv_host_cache and f"{size(settings.kv_host_cache)} of each host's memory"
    unless_recorded = "" if settings.kv_store_size else " (or the size last set for it)"
    store = settings.kv_store and f"{size(settings.store_bytes)} in {settings.kv_store}{unless_recorded}"
    return ", and ".join(f"up to {tier}" for tier in (host, store) if tier)
