"""Reads the secrets, which must stay out of logs and command lines, once, where the cluster is deployed from."""

import os
import re
import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton.cluster import Progress
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import is_loopback
from kvbaton_core.rpc.secret import find_or_make_secret
from kvbaton_core.settings import Settings
from kvbaton_core.text_files import read_text
from router.api.auth import Tls

# Strict, or a heading, a bullet or the `sales:` of `sales: KEY` would become a key that anyone could guess.
_KEY_IN_A_FILE = re.compile(r"[\w.~+/-]{16,}=*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Credentials:
    secret: str = field(repr=False)
    api_keys: dict[str, str] = field(repr=False)
    hub_token: str | None = field(repr=False)
    tls: Tls | None


def read_credentials(settings: Settings, progress: Progress) -> Credentials:
    api_keys = settings.api_key | (_read_keys(settings.api_key_file, progress) if settings.api_key_file else {})
    if not all(key.isascii() and key.isprintable() and " " not in key for key in api_keys):
        raise SetupError("an API key has a space or a character beyond ASCII, which a header cannot carry")
    if not (api_keys or settings.allow_anonymous or is_loopback(settings.host)):
        raise SetupError(
            f"a router that listens on {settings.host} needs an API key: set --api-key or api_key_file, "
            "or let anyone who can reach it use the model with --allow-anonymous"
        )
    if api_keys and settings.allow_anonymous:
        raise SetupError("allow_anonymous is set beside an API key; remove one of them")
    return Credentials(find_or_make_secret(), api_keys, _read_token(settings.token_source), _read_tls(settings))


def _read_keys(name: str, progress: Progress) -> dict[str, str]:
    """Returns each key's tenant, from a file that is made if missing. A line has a key, and then maybe its tenant."""
    path = Path(name).expanduser()
    if not path.exists():
        _make_key_file(path)
        progress(f"Made an API key in {path}")
    keys: dict[str, str] = {}
    for number, line in enumerate(read_text(path, "api_key_file").splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        key, tenant = words[0], " ".join(words[1:])
        if not _KEY_IN_A_FILE.fullmatch(key):
            raise SetupError(
                f"line {number} of api_key_file {path} should begin with a key of at least 16 letters, digits or "
                "-._~+/, with no quotes or commas; a tenant may follow after a space, and # starts a comment"
            )
        if keys.setdefault(key, tenant) != tenant:
            raise SetupError(f"line {number} of api_key_file {path} gives a key to a second tenant")
    if not keys:
        raise SetupError(f"api_key_file {path} holds no key; write one on each line, or delete it to have one made")
    return keys


def _make_key_file(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(f"kvb-{secrets.token_urlsafe(24)}\n")
    except OSError as error:
        raise SetupError(f"cannot make api_key_file {path}: {error.strerror}") from None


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


def _read_tls(settings: Settings) -> Tls | None:
    if not (settings.tls_cert and settings.tls_key):
        if settings.tls_cert or settings.tls_key:
            raise SetupError("TLS needs both tls_cert and tls_key")
        return None
    files = {"tls_cert": settings.tls_cert, "tls_key": settings.tls_key}
    tls = Tls(*(read_text(Path(path).expanduser(), name).encode() for name, path in files.items()))
    try:
        tls.context()
    except ssl.SSLError as error:
        reason = "they do not match" if "MISMATCH" in str(error) else "both must be PEM, and the key not encrypted"
        raise SetupError(f"cannot use tls_cert and tls_key: {reason}") from None
    return tls
