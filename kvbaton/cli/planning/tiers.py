"""The flags of `kvbaton plan` for KV tiers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from kvbaton.cli.flags import read_speed
from kvbaton.planner.layout import Tiers, WorkerKind
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.page_files import file_bytes
from kvbaton_core.registry.interface import TierKind
from kvbaton_core.settings import USUAL_STORE_BYTES, Size

_LEAST_TIER_BYTES, _MOST_TIER_BYTES = 10**6, 10**17


def read_tiers(flags: dict[str, Any]) -> Tiers:
    if flags["kv_store"] is not None and not flags["kv_store"].strip():
        raise SetupError("--kv-store should name a folder, and is empty")
    readers: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
        "kv_host_cache": ("host_bytes", _size),
        "kv_store_size": ("store_bytes", _size),
        "kv_host_speed": ("host_bytes_per_second", read_speed),
        "kv_store_speed": ("store_bytes_per_second", read_speed),
    }
    given = {
        field: read(flags[name], "--" + name.replace("_", "-"))
        for name, (field, read) in readers.items()
        if flags[name] is not None
    }
    return replace(Tiers(store_bytes=USUAL_STORE_BYTES if flags["kv_store"] else 0), **given)


def check_tiers(tiers: Tiers, kinds: list[WorkerKind]) -> None:
    """Raises if `kvbaton serve` would refuse these tiers for this model."""
    if tiers and not all(kind.can_save for kind in kinds):
        raise SetupError("this model's KV cannot be kept in a tier, so leave out --kv-host-cache and the store")
    least = file_bytes(1, max(kind.kv_format.page_bytes for kind in kinds), shards=1)
    if any(0 < size < least for size in (tiers.host_bytes, tiers.store_bytes)):
        raise SetupError(f"a KV tier should hold at least one page, of {least / 1e6:.1f} MB")


def varied_tier(flags: dict[str, Any]) -> TierKind | None:
    """Returns the tier whose size the user asks about, if the flags show one."""
    if flags["kv_store"] or flags["kv_store_size"]:
        return "store"
    return "host" if flags["kv_host_cache"] else None


def _size(text: str, name: str) -> int:
    with suppress(ValueError, OverflowError):
        if _LEAST_TIER_BYTES <= (size := int(TypeAdapter(Size).validate_python(text))) <= _MOST_TIER_BYTES:
            return size
    raise SetupError(f"{name} should be a size from 1MB to 100PB, such as 500GB (got {text[:40]!r})")
