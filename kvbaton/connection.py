"""A client's address, credentials and TLS, and the translation of gRPC errors into `KvbatonError`."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kvbaton_core.errors import SetupError, invalid
from kvbaton_core.rpc.error_details import unpack_error
from kvbaton_core.rpc.network import CHANNEL_OPTIONS, split_address
from kvbaton_core.rpc.secret import ADMIN_HEADER, derive, find_secret

DEFAULT_ADDRESS = "127.0.0.1:50051"

TlsChoice = bool | str | os.PathLike[str] | None
Metadata = tuple[tuple[str, str], ...]

_YES_OR_NO = {"1": True, "true": True, "yes": True, "": False, "0": False, "false": False, "no": False}


@dataclass(frozen=True, slots=True)
class Connection:
    address: str
    metadata: Metadata = field(repr=False)
    credentials: grpc.ChannelCredentials | None

    @classmethod
    def to(cls, address: str | None, api_key: str | None, tls: TlsChoice) -> "Connection":
        key = (api_key or os.environ.get("KVBATON_API_KEY", "").partition(",")[0]).strip()
        if not (key.isascii() and key.isprintable()):
            raise invalid("the API key has a character beyond ASCII, which a header cannot carry")
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        return cls(_resolve_address(address), metadata, _credentials(tls))

    @property
    def admin_metadata(self) -> Metadata:
        try:
            secret = find_secret()
        except SetupError:
            secret = None
        return ((ADMIN_HEADER, derive(secret, "admin")),) if secret else ()

    @property
    def status_metadata(self) -> Metadata:
        return self.metadata or self.admin_metadata

    def open(self) -> grpc.Channel:
        if self.credentials:
            return grpc.secure_channel(self.address, self.credentials, CHANNEL_OPTIONS)
        return grpc.insecure_channel(self.address, CHANNEL_OPTIONS)

    def open_async(self) -> grpc.aio.Channel:
        if self.credentials:
            return grpc.aio.secure_channel(self.address, self.credentials, CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS)


@contextmanager
def translating_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or error.code().name
        if code is grpc.StatusCode.UNAVAILABLE and details.endswith("Connection refused"):
            details = f"nothing listens at {address}; is `kvbaton serve` running?"
        elif code is grpc.StatusCode.UNAVAILABLE and details.startswith("failed to connect to all addresses"):
            reason = details.rpartition("last error: ")[2]
            details = f"the cluster at {address} is not available: {reason}; check the address, and --tls"
        elif code is grpc.StatusCode.UNAVAILABLE:
            details = f"the cluster at {address} is not available: {details}"
        trailers: Any = error.trailing_metadata() or ()  # pairs, though gRPC's type stubs say otherwise
        raise unpack_error(code, details, trailers) from None


def _resolve_address(address: str | None) -> str:
    address = address or os.environ.get("KVBATON_ADDRESS") or DEFAULT_ADDRESS
    if not split_address(address):
        raise invalid(f"the address must be the router's gRPC HOST:PORT, such as {DEFAULT_ADDRESS} (got {address!r})")
    return address


def _credentials(tls: TlsChoice) -> grpc.ChannelCredentials | None:
    if tls is None:
        tls = os.environ.get("KVBATON_TLS", "")
    if isinstance(tls, str):
        tls = _YES_OR_NO.get(tls.lower(), tls)
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    path = Path(tls).expanduser()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)  # gRPC would not say what is wrong with it
        return grpc.ssl_channel_credentials(path.read_bytes())
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise invalid(f"tls should be true, or a file of certificates to trust, and {path} is not: {reason}") from None
