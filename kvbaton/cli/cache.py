"""`kvbaton cache`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from grpc import StatusCode

from kvbaton.cli.flags import flag
from kvbaton.cli.terminal import Address, Tls, model_option, sanitize
from kvbaton.connection import Connection, translating_errors
from kvbaton_core.errors import KvbatonError, SetupError, invalid
from kvbaton_core.sizes import size
from kvbaton_core.stubs.admin_pb2 import ClearCacheRequest
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub

cache = typer.Typer(no_args_is_help=True, help="Manage the KV that is kept in host memory and in the store.")


@cache.command()
def clear(
    tenant: Annotated[str | None, flag("NAME", "Only this tenant's KV, by its name in the key file.")] = None,
    tenant_key: Annotated[str | None, flag("KEY", "Only the KV of this API key, which is its own tenant.")] = None,
    model: Annotated[str | None, model_option("Only this model's KV, with its adapters'.")] = None,
    kv_store: Annotated[str | None, flag("DIR", "Clear this folder, and ask no cluster.")] = None,
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Remove the KV in every host's memory tier and in the store, whole or for one tenant or model.

    Workers' own caches are not cleared, and a prompt that is sent again is saved again.
    """
    for name, value in {
        "--tenant": tenant,
        "--tenant-key": tenant_key,
        "--model": model,
        "--kv-store": kv_store,
    }.items():
        if value is not None and not value.strip():  # a shell variable that was not set must not mean everything
            raise invalid(f"{name} should not be empty")
    whose = _tenant(tenant, tenant_key)
    if kv_store is None:
        _clear_cluster(Connection.to(address, None, tls), whose, model or "")
    elif model:
        raise invalid("--model needs the cluster, which knows the models' names; leave it or --kv-store out")
    else:
        _clear_folder(Path(os.path.expanduser(kv_store)), whose)  # noqa: PTH111 - Path's raises for an unknown user


def _tenant(name: str | None, key: str | None) -> str | None:
    from router.api.auth import tenant_of

    if name and key:
        raise invalid("give --tenant or --tenant-key, not both")
    if name and not name.isprintable():
        raise invalid("--tenant should be a name of printable characters")
    return tenant_of((key or "").strip(), (name or "").strip()) if name or key else None


def _clear_cluster(connection: Connection, tenant: str | None, model: str) -> None:
    try:
        with connection.open() as channel, translating_errors(connection.address):
            request = ClearCacheRequest(tenant=tenant, model=model)
            for progress in AdminStub(channel).ClearCache(request, metadata=connection.admin_metadata):
                print(sanitize(progress.line), flush=True)
    except KvbatonError as error:
        if error.code is StatusCode.UNIMPLEMENTED:
            raise KvbatonError(error.code, "this router runs an older kvbaton, which has no KV tiers") from None
        if error.code is StatusCode.UNAVAILABLE:
            raise KvbatonError(error.code, f"{error.message} (with no cluster, give --kv-store DIR)") from None
        raise


def _clear_folder(store: Path, tenant: str | None) -> None:
    from kvbaton_core.tiers.folder import Folder

    folder = Folder(store)
    try:
        if folder.path.name not in os.listdir(store):  # noqa: PTH208
            hint = "give the folder above it" if store.name == folder.path.name else "give the cluster's kv_store"
            raise SetupError(f"{store} is no KV store, since it has no {folder.path.name}; {hint}")
        removed = folder.clear(tenant)
    except OSError as error:
        raise SetupError(f"cannot clear {store}: {error.strerror}") from None
    if removed or tenant is None:
        print(sanitize(f"Removed {size(removed)} from {store}"))
    else:
        print(
            sanitize(f"Removed nothing: {store} has no KV of that tenant. A key with a tenant's name needs --tenant.")
        )
