"""Reads the secrets, which must stay out of logs and command lines, where the cluster is deployed from."""

import os
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton.cluster import Progress
from kvbaton.cluster.credentials.files import AccessFile, absolute, keyless_tenants_warning
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import is_loopback
from kvbaton_core.rpc.secret import find_or_make_secret
from kvbaton_core.settings import Settings
from kvbaton_core.text_files import read_text
from router.api.auth import Tls


@dataclass(frozen=True, slots=True)
class Credentials:
    """The secrets as they were when the cluster was deployed. What came from `files` may have been reloaded since."""

    secret: str = field(repr=False)
    api_keys: dict[str, str] = field(repr=False)
    hub_token: str | None = field(repr=False)
    tls: Tls | None
    files: tuple[AccessFile, ...] = ()
    host: str = field(default_factory=socket.gethostname)
    """The machine on which the files were read."""

    @property
    def has_key_file(self) -> bool:
        return any(file.setting == "api_key_file" for file in self.files)


def read_credentials(settings: Settings, progress: Progress, make_key: bool = True) -> Credentials:
    """Reads and checks the secrets. A missing `api_key_file` is made, or passed over if `make_key` is not set."""
    files, api_keys, tls = [], dict(settings.api_key), None
    is_missing = lacks_key_file(settings)
    if is_missing and not make_key:
        api_keys[_new_key()] = ""  # which nobody has, so that these credentials could never open a cluster to all
    elif settings.api_key_file:
        if is_missing:
            _make_key_file(absolute(settings.api_key_file), progress)
        files.append(AccessFile.read("api_key_file", settings.api_key_file))
        api_keys |= files[-1].content
    _check_keys(settings, api_keys)
    if settings.tls_cert and settings.tls_key:
        files.append(AccessFile.read("tls_cert", settings.tls_cert, settings.tls_key))
        tls = Tls(*(text.encode() for text in files[-1].content))
    elif settings.tls_cert or settings.tls_key:
        raise SetupError("TLS needs both tls_cert and tls_key")
    if settings.tenant_file:
        files.append(AccessFile.read("tenant_file", settings.tenant_file, keys=api_keys))
        if (warning := keyless_tenants_warning(files[-1].content, api_keys)) and (make_key or not is_missing):
            progress(warning)
    return Credentials(find_or_make_secret(), api_keys, _read_token(settings.token_source), tls, tuple(files))


def lacks_key_file(settings: Settings) -> bool:
    return settings.api_key_file is not None and not os.path.lexists(absolute(settings.api_key_file))


def _check_keys(settings: Settings, api_keys: dict[str, str]) -> None:
    if not all(key.isascii() and key.isprintable() and " " not in key for key in api_keys):
        raise SetupError("an API key has a space or a character beyond ASCII, which a header cannot carry")
    if not (api_keys or settings.allow_anonymous or is_loopback(settings.host)):
        raise SetupError(
            f"a router that listens on {settings.host} needs an API key: set --api-key or api_key_file, "
            "or let anyone who can reach it use the model with --allow-anonymous"
        )
    if api_keys and settings.allow_anonymous:
        raise SetupError("allow_anonymous is set beside an API key; remove one of them")


def _new_key() -> str:
    return f"kvb-{secrets.token_urlsafe(24)}"


def _make_key_file(path: Path, progress: Progress) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(f"{_new_key()}\n")
    except OSError as error:
        raise SetupError(f"cannot make api_key_file {path}: {error.strerror}") from None
    progress(f"Made an API key in {path}")


def _read_token(source: str | None) -> str | None:
    kind, _, where = (source or "").partition(":")
    if source is None:
        from huggingface_hub import get_token

        return get_token()
    if kind not in ("env", "file") or not where.strip():  # not quoted, since it may be the token itself
        raise SetupError("token_source should be env:NAME or file:PATH")
    where = where.strip()
    token = os.environ.get(where, "") if kind == "env" else read_text(Path(where).expanduser(), "token_source")
    if len(token.split()) != 1 or not token.isascii():
        noun = "variable" if kind == "env" else "file"
        raise SetupError(f"token_source names the {noun} {where}, which holds no token")
    return token.strip()
