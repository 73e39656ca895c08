"""`kvbaton serve`."""

import asyncio
import contextlib
import logging
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvbaton.cli.terminal import stamped
from kvbaton.cluster import Progress
from kvbaton.connection import DEFAULT_ADDRESS
from kvbaton_core.errors import SetupError
from kvbaton_core.logs import PROGRESS_LOGGER
from kvbaton_core.logs.formats import JsonFormatter
from kvbaton_core.rpc.network import is_loopback, join_address
from router.interpreter import calm_collector

if TYPE_CHECKING:
    from kvbaton.cluster.release import Release
    from kvbaton_core.settings import Settings

logger = logging.getLogger(PROGRESS_LOGGER)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WILDCARDS = ("0.0.0.0", "[::]")
_REPEATABLE = ("served_model_name", "lora", "calibrations", "api_key", "cors_origins")
_Given = list[str] | None
"""Each value that a flag was given. Of several, the parser would otherwise keep the last and say nothing."""


def _flag(metavar: str, default: str, text: str) -> Any:
    """Declares a flag. Its value stays text: the settings check it, as they check variables and files."""
    return typer.Option(metavar=metavar, show_default=False, help=f"{text} Default: {default}.")


def serve(
    context: typer.Context,
    config: Annotated[_Given, _flag("FILE", "$KVBATON_CONFIG", "A YAML file of settings.")] = None,
    model: Annotated[_Given, _flag("NAME", "SmolLM2-360M-Instruct on a CPU", "A hub name or a folder.")] = None,
    revision: Annotated[_Given, _flag("NAME", "main", "A branch, tag or commit of a hub model.")] = None,
    served_model_name: Annotated[
        _Given, _flag("NAME", "--model", "A name that clients may use. Repeatable; the first is listed.")
    ] = None,
    chat_template: Annotated[_Given, _flag("FILE", "the model's own", "A Jinja chat template.")] = None,
    task: Annotated[_Given, _flag("NAME", "as the checkpoint says", "generate or embed.")] = None,
    lora: Annotated[
        _Given, _flag("NAME=PATH", "none", "A PEFT adapter, which clients ask for as the model NAME. Repeatable.")
    ] = None,
    prefill: Annotated[_Given, _flag("N", "1", "Prefill workers, which process prompts.")] = None,
    decode: Annotated[_Given, _flag("N", "1", "Decode workers, which generate answers.")] = None,
    workers: Annotated[_Given, _flag("N", "a fixed ratio", "Workers that change pools as traffic does.")] = None,
    min_workers: Annotated[_Given, _flag("N", "as it starts", "The fewest workers that scaling leaves.")] = None,
    max_workers: Annotated[_Given, _flag("N", "no scaling", "Scale with the traffic, up to this many.")] = None,
    idle_seconds: Annotated[_Given, _flag("TIME", "never", "Stop the workers after this long with no request.")] = None,
    routers: Annotated[_Given, _flag("N", "1", "Routers. Those on one host share its ports.")] = None,
    engine: Annotated[_Given, _flag("NAME", "auto", "auto, builtin or vllm.")] = None,
    transport: Annotated[_Given, _flag("NAME", "auto", "How KV travels: auto, grpc, ray or nixl.")] = None,
    placement: Annotated[_Given, _flag("MODE", "auto", "auto, split or colocated.")] = None,
    ttft: Annotated[_Given, _flag("TIME", "3s; 2s on GPUs", "The target time to first token.")] = None,
    tpot: Annotated[_Given, _flag("TIME", "100ms; 50ms on GPUs", "The target time per output token.")] = None,
    dtype: Annotated[_Given, _flag("NAME", "auto", "auto, float32, bfloat16 or float16.")] = None,
    kv_cache: Annotated[_Given, _flag("SIZE", "what fits", "KV memory for each worker, such as 2GB.")] = None,
    kv_host_cache: Annotated[
        _Given, _flag("SIZE", "off", "Keep evicted KV in this much of each host's memory.")
    ] = None,
    kv_store: Annotated[
        _Given, _flag("DIR", "off", "Keep KV in this folder too, so that it outlasts restarts.")
    ] = None,
    kv_store_size: Annotated[
        _Given, _flag("SIZE", "as last set, or 100GB", "The most that the folder may hold.")
    ] = None,
    draft_tokens: Annotated[_Given, _flag("N", "0", "Speculate: the most guessed tokens in a step.")] = None,
    decode_draft_tokens: Annotated[_Given, _flag("N", "--draft-tokens", "The same, for the decode pool.")] = None,
    weight_bits: Annotated[_Given, _flag("8", "as stored", "Round the weights to 8 bits.")] = None,
    decode_weight_bits: Annotated[_Given, _flag("8", "--weight-bits", "The same, for the decode pool.")] = None,
    kv_bits: Annotated[_Given, _flag("16", "as --dtype", "Keep KV in 16 bits, in both pools.")] = None,
    prefill_gpus: Annotated[_Given, _flag("N", "1", "GPUs for each prefill worker, with vLLM.")] = None,
    decode_gpus: Annotated[_Given, _flag("N", "1", "GPUs for each decode worker, with vLLM.")] = None,
    vllm_args: Annotated[_Given, _flag("YAML", "none", "Such as '{max_num_seqs: 64}', for both pools.")] = None,
    prefill_vllm_args: Annotated[_Given, _flag("YAML", "none", "The same, for the prefill pool.")] = None,
    decode_vllm_args: Annotated[_Given, _flag("YAML", "none", "The same, for the decode pool.")] = None,
    calibrations: Annotated[
        _Given, _flag("PATH", "none", "A file from `kvbaton calibrate`, or its folder. Repeatable.")
    ] = None,
    host: Annotated[_Given, _flag("ADDRESS", "127.0.0.1", "Where the router listens.")] = None,
    grpc_port: Annotated[_Given, _flag("PORT", "50051", "0 picks a free one.")] = None,
    http_port: Annotated[_Given, _flag("PORT", "8000", "0 picks a free one.")] = None,
    redis_url: Annotated[_Given, _flag("URL", "a private one", "The Redis to use.")] = None,
    api_key: Annotated[_Given, _flag("KEY", "none", "A key that clients must give. Repeatable.")] = None,
    api_key_file: Annotated[_Given, _flag("FILE", "none", "A key on each line, and after it its tenant.")] = None,
    tenant_file: Annotated[_Given, _flag("FILE", "none", "Each tenant's limits, weight and priority.")] = None,
    usage_file: Annotated[_Given, _flag("FILE", "in ~/.local/state/kvbaton", "Where usage by tenant is kept.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback with no API key.")
    ] = False,
    tls_cert: Annotated[_Given, _flag("FILE", "no TLS", "A PEM certificate chain for both ports.")] = None,
    tls_key: Annotated[_Given, _flag("FILE", "no TLS", "Its private key.")] = None,
    cors_origins: Annotated[
        _Given,
        _flag(
            "ORIGIN", "any; local ones on loopback with no key", "A web origin that may call the API, or *. Repeatable."
        ),
    ] = None,
    stored_responses: Annotated[
        _Given, _flag("SIZE", "off", "Keep /v1/responses for previous_response_id, up to this for each tenant.")
    ] = None,
    stored_response_seconds: Annotated[_Given, _flag("TIME", "24h", "How long a response is kept.")] = None,
    log_level: Annotated[_Given, _flag("LEVEL", "info", "debug, info, warning or error.")] = None,
    log_format: Annotated[_Given, _flag("FORMAT", "text", "text or json.")] = None,
    log_dir: Annotated[_Given, _flag("DIR", "~/.local/state/kvbaton/logs", "Where logs are kept.")] = None,
    log_stdout: Annotated[
        bool, typer.Option("--log-stdout", help="Print every log line too, access lines included.")
    ] = False,
    ray_address: Annotated[
        _Given, _flag("ADDRESS", "a private Ray", "Deploy on this Ray (auto or HOST:PORT), and return.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Check the settings and the model, and start nothing.")
    ] = False,
) -> None:
    """Start routers and both pools: on this machine until Ctrl-C, or on a Ray cluster for good."""
    started_at = time.monotonic()
    calm_collector()
    settings = None

    def progress(message: str) -> None:
        if settings and _prints_json(settings):
            record = logger.makeRecord(logger.name, logging.INFO, "", 0, message, (), None)
            _print(JsonFormatter(settings.cluster, "serve").format(record))
        else:
            _print(stamped(message, started_at))

    _on_stop_signals(_stop)
    try:
        from kvbaton_core.settings_loader import load_settings

        flags = _flag_values(context.params)
        file = flags.pop("config", None) or os.environ.get("KVBATON_CONFIG")
        settings = load_settings(Path(file) if file else None, **flags)
        _run(settings, check, progress)
    except (KeyboardInterrupt, SystemExit):  # while Ray starts, its own handler turns SIGTERM into the second
        if settings and settings.ray_address:
            raise SetupError(
                "interrupted; a deployment that had begun carries on, and `kvbaton stop` ends it"
            ) from None
        progress("Stopped")
    except OSError as error:  # such as a disk that has filled since the checks
        raise SetupError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


def _flag_values(parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given, and raises if one that takes a single value was given different ones."""
    flags = {name: given for name, given in parameters.items() if given and name != "check"}
    for name, given in flags.items():
        if given is not True and name not in _REPEATABLE:
            # Port 0 means any port, so it does not contradict another.
            values = {value for value in given if not (name.endswith("_port") and value == "0")}
            if len(values) > 1:
                raise SetupError(f"--{name.replace('_', '-')} is given {len(values)} times, and takes one value")
            flags[name] = given[-1]
    return flags


def _run(settings: "Settings", check: bool, progress: Progress) -> None:
    if check:
        from kvbaton.cluster.launch.check import check_settings

        check_settings(settings, progress)
    elif settings.ray_address:
        from kvbaton.cluster.launch.remote import deploy

        deploy(settings, progress, _announce)
    else:
        from kvbaton.cluster.launch.local import run_local_cluster

        run_local_cluster(settings, progress, _announce)
        progress("Stopped")


def _prints_json(settings: "Settings") -> bool:
    return settings.log_stdout and settings.log_format == "json"


def _print(text: str) -> None:
    """Prints in one write, so that another thread's log line cannot come in between. A reader may have gone."""
    with contextlib.suppress(OSError):
        print(f"{text}\n", end="", flush=True)


def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)


def _stop(*_: object) -> None:
    """Interrupts the command. In an event loop it does so between tasks, since asyncio would log a task that failed."""
    _on_stop_signals(_interrupt)  # a second signal does not wait for a loop that is blocked
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        _interrupt()
    else:
        loop.call_soon_threadsafe(_interrupt)


def _interrupt(*_: object) -> None:
    """Raises `KeyboardInterrupt`, but only once: a second must not cut the clean-up short."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        _on_stop_signals(signal.SIG_IGN)
        raise KeyboardInterrupt


def _announce(release: "Release", routers: list[dict[str, Any]]) -> None:
    from kvbaton.cluster.launch.logs import describe_log_folder, log_setup
    from kvbaton.cluster.sizing.tiers import describe_tiers
    from kvbaton_core.usage import usage_path

    settings, credentials = release.settings, release.credentials
    grpc, http = (list(dict.fromkeys(_reachable(router, api) for router in routers)) for api in ("grpc", "http"))
    scheme = "https" if credentials.tls else "http"
    fields = {"fields": {"grpc": ",".join(grpc), "http": ",".join(f"{scheme}://{address}" for address in http)}}
    logger.handle(
        ready := logger.makeRecord(logger.name, logging.INFO, "", 0, "kvbaton is ready", (), None, extra=fields)
    )
    if _prints_json(settings):
        _print(JsonFormatter(settings.cluster, "serve").format(ready))
        return
    lines = ["", "kvbaton is ready", f"  gRPC       {', '.join(grpc)}"]
    for name, path in (("Page", "/"), ("OpenAI", "/v1"), ("Anthropic", ""), ("Ollama", ""), ("Health", "/health")):
        lines.append(f"  {name:9}  {', '.join(f'{scheme}://{address}{path}' for address in http)}")
    if release.others:
        lines.append(f"  Models     {', '.join(model.settings.names[0] for model in release.models.values())}")
    if tiers := describe_tiers(release.with_tiers):
        lines.append(f"  KV tiers   {tiers}")
    if os.access(log_setup(settings).path, os.W_OK):
        lines.append(f"  Logs       in {describe_log_folder(settings)}")
    lines.append(f"  Usage      in {usage_path(settings.usage_file, settings.cluster)}")
    if settings.api_key_file:
        lines.append(f"  Keys       in {Path(settings.api_key_file).expanduser()} on {socket.gethostname()}")
    if not is_loopback(settings.host) and settings.allow_anonymous:
        lines.append("  Anyone who can reach these ports can use the model: there is no authentication.")
    key = "KVBATON_API_KEY=... " if credentials.api_keys else ""
    options = "" if grpc[0] == DEFAULT_ADDRESS else f" --address {grpc[0]}"
    options += " --tls true" if credentials.tls else ""
    command = "kvbaton" if settings.ray_address else _own_command()
    example = f'{key}{command} chat{options} "Why is the sky blue?"'
    if all(model.settings.task == "embed" for model in release.models.values()):
        header = " -H 'Authorization: Bearer ...'" if credentials.api_keys else ""
        example = f"""curl{header} {scheme}://{http[0]}/v1/embeddings -d '{{"input": "Why is the sky blue?"}}'"""
    lines += ["", "Try it from another terminal:", f"  {example}", ""]
    _print("\n".join(lines))


def _reachable(router: dict[str, Any], api: str) -> str:
    host, _, port = router[api].rpartition(":")
    return join_address(router["host"], int(port)) if host in _WILDCARDS else str(router[api])


def _own_command() -> str:
    """Returns the command that runs this installation from a shell in which its environment may not be active."""
    script = Path(sys.executable).with_name("kvbaton")
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m kvbaton"
    return shlex.quote(str(script))
