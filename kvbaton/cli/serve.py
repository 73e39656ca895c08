"""`kvbaton serve`."""

import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvbaton.calls import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from router.server import RouterAddresses

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def _flag(metavar: str, default: str, text: str) -> Any:
    """Flags arrive as text: the settings check them, as they check variables and files."""
    return typer.Option(metavar=metavar, show_default=False, help=f"{text} Default: {default}.")


def serve(
    context: typer.Context,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="KVBATON_CONFIG", help="A YAML file of settings.")
    ] = None,
    model: Annotated[str | None, _flag("NAME", "SmolLM2-360M-Instruct on a CPU", "A hub name or a folder.")] = None,
    prefill: Annotated[str | None, _flag("N", "1", "Workers that read prompts.")] = None,
    decode: Annotated[str | None, _flag("N", "1", "Workers that write answers.")] = None,
    engine: Annotated[str | None, _flag("NAME", "auto", "auto, builtin or vllm.")] = None,
    transport: Annotated[str | None, _flag("NAME", "auto", "How KV travels: auto, grpc or ray.")] = None,
    placement: Annotated[str | None, _flag("MODE", "auto", "auto, split or colocated.")] = None,
    dtype: Annotated[str | None, _flag("NAME", "auto", "auto, float32, bfloat16 or float16.")] = None,
    kv_cache: Annotated[str | None, _flag("SIZE", "what fits", "KV memory for each worker, such as 2GB.")] = None,
    prefill_gpus: Annotated[str | None, _flag("N", "1", "GPUs for each prefill worker, with vLLM.")] = None,
    decode_gpus: Annotated[str | None, _flag("N", "1", "GPUs for each decode worker, with vLLM.")] = None,
    vllm_args: Annotated[str | None, _flag("YAML", "none", "Such as '{max_num_seqs: 64}', for both pools.")] = None,
    prefill_vllm_args: Annotated[str | None, _flag("YAML", "none", "The same, for the prefill pool.")] = None,
    decode_vllm_args: Annotated[str | None, _flag("YAML", "none", "The same, for the decode pool.")] = None,
    host: Annotated[str | None, _flag("ADDRESS", "127.0.0.1", "Where the router listens.")] = None,
    grpc_port: Annotated[str | None, _flag("PORT", "50051", "0 picks a free one.")] = None,
    http_port: Annotated[str | None, _flag("PORT", "8000", "0 picks a free one.")] = None,
    redis_url: Annotated[str | None, _flag("URL", "a private one", "The Redis to use.")] = None,
) -> None:
    """Start a router and both pools on this machine, and serve until Ctrl-C."""
    started_at = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - started_at:5.1f}s] {message}", flush=True)

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    try:
        from kvbaton.cluster.local import run_local_cluster
        from kvbaton_core.settings import load_settings

        run_local_cluster(load_settings(**context.params | {"config": config}), progress, _announce)
    except (KeyboardInterrupt, SystemExit):  # while Ray starts, its own handler turns SIGTERM into the second
        progress("Stopped")


def _stop(*_: object) -> None:
    for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _announce(addresses: "RouterAddresses") -> None:
    host, _, port = addresses.grpc.rpartition(":")
    reachable = f"{_WILDCARDS.get(host, host)}:{port}"
    option = "" if reachable == DEFAULT_ADDRESS else f" --address {reachable}"
    lines = ["", "kvbaton is ready", f"  gRPC    {addresses.grpc}", f"  Health  http://{addresses.http}/health"]
    if host not in ("localhost", "[::1]") and not host.startswith("127."):
        lines.append("  Anyone who can reach these ports can use the model: there is no authentication.")
    lines += ["", "Try it from another terminal:", f'  {_own_command()} chat{option} "Why is the sky blue?"', ""]
    print("\n".join(lines), flush=True)


def _own_command() -> str:
    """How to run this installation from a shell in which its environment may not be active."""
    script = Path(sys.executable).with_name("kvbaton")
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m kvbaton"
    return shlex.quote(str(script))
