"""A client's addresses, credentials and TLS, and the translation of gRPC errors into `KvbatonError`."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kvbaton_core.errors import KvbatonError, SetupError, invalid
from kvbaton_core.rpc.error_details import unpack_error
from kvbaton_core.rpc.network import CHANNEL_OPTIONS, channel_options, split_address
from kvbaton_core.rpc.secret import ADMIN_HEADER, derive, find_secret

DEFAULT_ADDRESS = "127.0.0.1:50051"

Addresses = str | Sequence[str] | None
TlsChoice = bool | str | os.PathLike[str] | None
Metadata = tuple[tuple[str, str], ...]

# With another router to go to, a silent one is given up sooner.
_SILENCE_SECONDS, _CONNECT_SECONDS = 6, 3
_CONNECT_OPTION = {"grpc.min_reconnect_backoff_ms": _CONNECT_SECONDS * 1000}
_OPTIONS_WITH_SPARES = list((dict(channel_options(_SILENCE_SECONDS)) | _CONNECT_OPTION).items())
_NOT_CONNECTED = "failed to connect to all addresses"
_YES_OR_NO = {"1": True, "true": True, "yes": True, "": False, "0": False, "false": False, "no": False}


@dataclass(frozen=True, slots=True)
class Connection:
    addresses: tuple[str, ...]
    metadata: Metadata = field(repr=False)
    credentials: grpc.ChannelCredentials | None

    @classmethod
    def to(cls, address: Addresses, api_key: str | None, tls: TlsChoice) -> "Connection":
        key = (api_key or os.environ.get("KVBATON_API_KEY", "").partition(",")[0]).strip()
        if not (key.isascii() and key.isprintable()):
            raise invalid("the API key has a character beyond ASCII, which a header cannot carry")
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        return cls(_resolve_addresses(address), metadata, _credentials(tls))

    @property
    def address(self) -> str:
        """All the addresses, as --address takes them."""
        return ",".join(self.addresses)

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

    def open(self, address: str = "") -> grpc.Channel:
        """Returns a channel to the address, or else to the first one that answers."""
        address = address or self._first_to_answer()
        if self.credentials:
            return grpc.secure_channel(address, self.credentials, self._options)
        return grpc.insecure_channel(address, self._options)

    def open_async(self, address: str = "") -> grpc.aio.Channel:
        address = address or self._first_to_answer()
        if self.credentials:
            return grpc.aio.secure_channel(address, self.credentials, self._options)
        return grpc.aio.insecure_channel(address, self._options)

    @property
    def _options(self) -> list[tuple[str, int]]:
        return CHANNEL_OPTIONS if len(self.addresses) == 1 else _OPTIONS_WITH_SPARES

    def _first_to_answer(self) -> str:
        for address in self.addresses[:-1]:
            with self.open(address) as channel, suppress(grpc.RpcError):
                check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
                check(b"", timeout=_CONNECT_SECONDS)
                return address
        return self.addresses[-1]


@contextmanager
def translating_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise translate(error, address) from None


def translate(error: grpc.RpcError, address: str) -> KvbatonError:
    code, details = error.code(), error.details() or error.code().name
    if code is grpc.StatusCode.UNAVAILABLE and details.endswith("Connection refused"):
        details = f"nothing listens at {address}; is `kvbaton serve` running?"
    elif code is grpc.StatusCode.UNAVAILABLE and details.startswith(_NOT_CONNECTED):
        reason = details.rpartition("last error: ")[2]
        details = f"the cluster at {address} is not available: {reason}; check the address, and --tls"
    elif code is grpc.StatusCode.UNAVAILABLE:
        details = f"the cluster at {address} is not available: {details}"
    trailers: Any = error.trailing_metadata() or ()  # pairs, though gRPC's type stubs say otherwise
    return unpack_error(code, details, trailers)


def never_connected(error: grpc.RpcError) -> bool:
    """Returns whether a call failed for want of a connection, rather than by losing one."""
    details = error.details() or ""
    return details.startswith(_NOT_CONNECTED) or "resol" in details  # of a name, in the words of either resolver


def _resolve_addresses(given: Addresses) -> tuple[str, ...]:
    given = given or os.environ.get("KVBATON_ADDRESS") or DEFAULT_ADDRESS
    addresses = [each.strip() for each in (given if isinstance(given, str) else ",".join(map(str, given))).split(",")]
    for address in addresses:
        if not split_address(address):
            example = f"such as {DEFAULT_ADDRESS}"
            raise invalid(f"the address must be the router's gRPC HOST:PORT, {example} (got {address!r})")
    return tuple(dict.fromkeys(addresses))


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
