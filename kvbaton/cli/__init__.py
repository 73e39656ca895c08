"""The `kvbaton` command. Each subcommand imports what is heavy only when it runs."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from kvbaton.cli.admin import drain, scale, stop
from kvbaton.cli.bench import bench
from kvbaton.cli.cache import cache
from kvbaton.cli.calibrate import calibrate
from kvbaton.cli.chat import chat
from kvbaton.cli.decide import decide
from kvbaton.cli.doctor import doctor
from kvbaton.cli.lora import lora
from kvbaton.cli.planning import plan
from kvbaton.cli.profile import profile
from kvbaton.cli.requests import requests
from kvbaton.cli.serve import serve
from kvbaton.cli.status import status
from kvbaton.cli.sweep import sweep
from kvbaton.cli.terminal import sanitize
from kvbaton.cli.usage import usage
from kvbaton_core.errors import KvbatonError, SetupError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    serve,
    chat,
    decide,
    calibrate,
    status,
    doctor,
    requests,
    usage,
    scale,
    drain,
    stop,
    bench,
    profile,
    plan,
    sweep,
):
    app.command()(command)
app.add_typer(cache, name="cache")
app.add_typer(lora, name="lora")


def _show_version(given: bool) -> None:
    if given:
        print(f"kvbaton {version('kvbaton')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Serve a language model from separate prefill and decode pools."""


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC prints a line whenever a peer shuts down
    try:
        app(prog_name="kvbaton")
    except (SetupError, KvbatonError) as error:
        sys.exit(f"error: {' '.join(sanitize(str(error)).split())}")
