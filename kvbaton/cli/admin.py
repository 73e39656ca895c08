"""`kvbaton scale`, `drain` and `stop`."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kvbaton.cli.terminal import Address, Config, Model, Tls, model_option, note, stamped
from kvbaton.connection import Connection, translating_errors
from kvbaton_core.errors import invalid
from kvbaton_core.stubs import admin_pb2 as pb
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub

_MOST = 2**32 - 1


def scale(
    prefill: Annotated[int | None, typer.Option(metavar="N", help="Prefill workers, which process prompts.")] = None,
    decode: Annotated[int | None, typer.Option(metavar="N", help="Decode workers, which generate answers.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="In all, in a ratio that follows traffic.")] = None,
    auto: Annotated[bool, typer.Option("--auto", help="Scale with the traffic again, as max_workers allows.")] = False,
    model: Model = None,
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Change the size of a model's pools, under traffic. A pool that is left out keeps its size."""
    if sum((prefill is not None or decode is not None, workers is not None, auto)) != 1:
        raise invalid(
            "give --prefill, --decode or both to fix the ratio, or --workers alone to leave it to the cluster, "
            "or --auto alone to leave the total to it too"
        )
    for flag, size in (("--prefill", prefill), ("--decode", decode), ("--workers", workers)):
        if not 0 <= (size or 0) <= _MOST:
            raise invalid(f"{flag} should be a number of workers, from 0 up (got {size})")
    request = pb.ScaleRequest(prefill=prefill, decode=decode, workers=workers, automatic=auto, model=model or "")
    follow(address, tls, lambda admin: admin.Scale, request)


def drain(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="Its id, as `kvbaton status` shows it.")],
    replace: Annotated[bool, typer.Option(help="Start another in its place, or let its pool shrink.")] = True,
    model: Annotated[str | None, model_option("Refuse unless it is this model's worker.")] = None,
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Stop one worker, once its requests have finished or moved."""
    request = pb.DrainRequest(worker_id=worker.encode(errors="replace").decode(), replace=replace, model=model or "")
    follow(address, tls, lambda admin: admin.Drain, request)


def stop(
    ray_address: Annotated[str | None, typer.Option(metavar="ADDRESS", help="As given to `serve`.")] = None,
    config: Config = None,
) -> None:
    """Take down a cluster that `serve --ray-address` deployed. Ray itself carries on."""
    from kvbaton_core.settings_loader import load_settings

    settings = load_settings(config, ray_address=ray_address)
    if not settings.ray_address:
        raise invalid("give --ray-address; a cluster that `kvbaton serve` runs by itself stops with Ctrl-C")
    from kvbaton.cluster.launch.remote import take_down

    count = take_down(settings, note)
    print(f"Stopped {count} processes" if count else f"No cluster named {settings.cluster} runs on this Ray")


def follow(address: str | None, tls: str | None, method: Callable[[AdminStub], Any], request: object) -> None:
    """Calls an Admin method, and prints its progress."""
    connection, started_at = Connection.to(address, None, tls), time.monotonic()
    with connection.open() as channel, translating_errors(connection.address):
        for progress in method(AdminStub(channel))(request, metadata=connection.admin_metadata):
            print(stamped(progress.line, started_at), flush=True)
