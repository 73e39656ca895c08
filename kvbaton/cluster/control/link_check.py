"""Checks that newly started workers can exchange KV: their formats match, and the link is fast enough."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from ray.exceptions import RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.control.processes import Process
from kvbaton.worker.link_monitor import kv_made_per_second
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role, WorkerRecord
from kvbaton_core.settings import PlacementMode, Settings
from kvbaton_core.tasks import within

_MEASURE_SECONDS = 120


def check_pairing(formats: dict[Role, KvFormat], mode: PlacementMode, progress: Progress) -> None:
    """Raises if the pools' KV formats differ. It runs after the start, since only a loaded engine knows its format."""
    if mode == "colocated" or len(formats) < 2 or not (reason := formats["prefill"].mismatch(formats["decode"])):
        return
    if mode == "auto" and formats["prefill"].immovable:  # no mistake in the settings, so there is nothing to fix
        progress(f"No request will be split, since {reason}")
    else:
        raise SetupError(f"the prefill and decode pools cannot pair: {reason}; --placement colocated needs no pairs")


async def check_links(workers: Sequence[Process], settings: Settings, progress: Progress) -> None:
    """Measures the link to each decode worker that does not know its own, one at a time, and reports the slowest."""
    if settings.placement == "colocated":
        return
    senders, receivers = ([worker for worker in workers if worker.kind == role] for role in ("prefill", "decode"))
    links = []
    for receiver, sender in zip(receivers, itertools.cycle(senders)):
        with suppress(RayError):  # one has died, which its health check reports
            prefill, decode = await sender.actor.record.remote(), await receiver.actor.record.remote()
            if decode.link_bytes_per_second or decode.kv_format.mismatch(prefill.kv_format):
                continue
            try:
                rate = await within(receiver.actor.measure_link.remote(prefill), _MEASURE_SECONDS)
                links.append((rate, prefill, receiver.id))
            except (RayTaskError, TimeoutError) as error:
                reason = error.cause if isinstance(error, RayTaskError) else f"a test took over {_MEASURE_SECONDS:g} s"
                progress(
                    f"Warning: KV does not get from {sender.id} to {receiver.id} over {settings.transport}, "
                    f"so split requests will be computed twice: {reason}"
                )
                return  # each further failure might take as long, and say the same
    if links:
        progress(describe_link(*min(links, key=lambda link: link[0]), settings))


def describe_link(bytes_per_second: float, sender: WorkerRecord, receiver_id: str, settings: Settings) -> str:
    """Returns the link's rate as a line, with a warning if it is below prefill's: recomputing KV is then faster."""
    made = kv_made_per_second(sender)
    figures = f"KV travels from {sender.id} to {receiver_id} at {_rate(bytes_per_second)} over {settings.transport}"
    if made:
        figures += f", and prefill makes it at {_rate(made)}"
    if bytes_per_second >= made:
        return figures
    remedy = "--placement auto" if settings.placement == "split" else "another --transport"
    return f"Warning: the link is too slow for splitting to pay. {figures}. Try a faster kv_interface, or {remedy}"


def _rate(bytes_per_second: float) -> str:
    unit, scale = ("GB/s", 1e9) if bytes_per_second >= 1e9 else ("MB/s", 1e6)
    return f"{bytes_per_second / scale:.1f} {unit}"
