"""The connection flags and terminal output helpers that the commands share."""

import re
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from kvbaton.connection import DEFAULT_ADDRESS
from kvbaton_core.results import Timings


def model_option(text: str) -> Any:
    """Declares a `--model` that names one of a cluster's models."""

    def encodable(name: str | None) -> str | None:
        return name and name.encode(errors="replace").decode()  # protobuf takes only UTF-8

    return typer.Option(metavar="NAME", help=text, callback=encodable)


Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        envvar="KVBATON_ADDRESS",
        help=f"A router's gRPC address, or several with commas. Default: {DEFAULT_ADDRESS}.",
    ),
]
ApiKey = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Default: $KVBATON_API_KEY, which unlike a flag other users cannot read."),
]
Tls = Annotated[
    str | None,
    typer.Option(metavar="true|FILE", help="Use TLS, and trust the usual authorities or FILE. Default: $KVBATON_TLS."),
]
Model = Annotated[str | None, model_option("Which of the cluster's models, if it has several.")]
ModelOrAdapter = Annotated[str | None, model_option("A model or an adapter. Default: the cluster's default model.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", envvar="KVBATON_CONFIG", help="As given to `serve`.")]

PHASE_COLOURS = {"load": "magenta", "queue": "bright_black", "prefill": "blue", "transfer": "yellow", "decode": "green"}

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def sanitize(text: str) -> str:
    """Removes the control characters through which text could command a terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def plain_console() -> Console:
    """Returns a console that reads no markup into what it prints."""
    return Console(markup=False, emoji=False, highlight=False)


def note(text: str, style: str = "dim") -> None:
    """Prints to standard error, so that standard output holds the answer alone."""
    Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True).print(sanitize(text), style=style)


def restored_text(timings: Timings) -> str:
    """Returns what a request's cache hit owes to the tiers, in brackets, or nothing."""
    parts = {"host memory": timings.restored_host_n, "the store": timings.restored_store_n}
    text = ", ".join(f"{tokens:,} from {tier}" for tier, tokens in parts.items() if tokens)
    return f" ({text})" if text else ""


def stamped(text: str, started_at: float) -> str:
    """Returns the text, prefixed with the seconds since `started_at`, a `time.monotonic()`."""
    return f"[{time.monotonic() - started_at:5.1f}s] {sanitize(text)}"
