"""`kvbaton lora`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from grpc import StatusCode
from rich.table import Column, Table

from kvbaton.cli.admin import follow
from kvbaton.cli.terminal import Address, Model, Tls, plain_console, sanitize
from kvbaton.connection import Connection, translating_errors
from kvbaton_core.errors import KvbatonError
from kvbaton_core.stubs import admin_pb2 as pb
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub

lora = typer.Typer(no_args_is_help=True, help="Manage the LoRA adapters, under traffic.")
_HASH_SHOWN = 8


@lora.command()
def add(
    adapter: Annotated[str, typer.Argument(metavar="NAME=PATH", help="Its name, and PEFT's folder on the head.")],
    model: Model = None,
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Add an adapter, or replace the one of that name. It returns once every worker has it."""
    from kvbaton_core.adapters import split_entry

    name, path = split_entry(adapter)
    path = path if path.startswith("~") else os.path.abspath(path)  # noqa: PTH100 - the head expands ~ to its own home
    request = pb.AddAdapterRequest(name=name, path=path, model=model or "")
    with _explaining_an_old_router():
        follow(address, tls, lambda admin: admin.AddAdapter, request)


@lora.command()
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `kvbaton lora list` shows it.")],
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Remove an adapter. It returns once its open answers are complete, and no worker has it."""
    request = pb.RemoveAdapterRequest(name=name.encode(errors="replace").decode())
    with _explaining_an_old_router():
        follow(address, tls, lambda admin: admin.RemoveAdapter, request)


@lora.command("list")
def list_adapters(
    model: Model = None,
    json_only: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Show the adapters, and how many workers have each."""
    connection = Connection.to(address, None, tls)
    with _explaining_an_old_router(), connection.open() as channel, translating_errors(connection.address):
        reply = AdminStub(channel).ListAdapters(pb.AdaptersQuery(model=model or ""), metadata=connection.admin_metadata)
    rows = json.loads(reply.json)
    if json_only:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print("There are no adapters")
    else:
        titles = ("adapter", "model", "rank", "workers", "hash", "path")
        table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
        for it in rows:
            cells = it["name"], it["model"], it["rank"], f"{it['workers']} of {it['of']}", it["hash"][:_HASH_SHOWN]
            table.add_row(*(sanitize(str(cell)) for cell in (*cells, it["path"])))
        plain_console().print(table)


@contextmanager
def _explaining_an_old_router() -> Iterator[None]:
    try:
        yield
    except KvbatonError as error:
        if error.code is StatusCode.UNIMPLEMENTED:
            raise KvbatonError(error.code, "this router runs an older kvbaton, which has no adapters") from None
        raise
