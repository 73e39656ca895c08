"""Where a client connects, and what it shows to be let in."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from kvbaton.calls import resolve_address
from kvbaton_core.errors import SetupError, invalid
from kvbaton_core.network import CHANNEL_OPTIONS
from kvbaton_core.secret import ADMIN_HEADER, derive, find_secret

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
        return cls(resolve_address(address), metadata, _credentials(tls))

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
