"""The cluster secret. It is Ray's auth token, since `ray up` already makes one and copies it to every host."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path
from typing import Literal

from kvbaton_core.errors import SetupError

ADMIN_HEADER = "x-kvbaton-admin"
WHERE_IT_IS = "~/.ray/auth_token on the machine that deployed the cluster"


def find_secret() -> str | None:
    """Returns the secret, or None. It looks where Ray does, in the same order."""
    if given := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return given
    try:
        return _path().read_text().strip() or None
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the cluster secret in {_path()}: {error}") from None


def find_or_make_secret() -> str:
    """Returns the secret, or makes one. If that cannot be saved, no other process can administer the cluster."""
    if found := find_secret():
        return found
    made, path = secrets.token_hex(32), _path()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
            print(made, file=file, flush=True)
            os.link(file.name, path)  # all at once, and not over one that another process has just made
    return find_secret() or made


def derive(secret: str, purpose: Literal["admin", "redis", "resume", "state", "workers"]) -> str:
    """Returns the token for one purpose. Each has its own, so that overhearing one opens nothing else."""
    return hmac.new(secret.encode(), f"kvbaton {purpose}".encode(), "sha256").hexdigest()


def same(given: str, expected: str) -> bool:
    """Compares two tokens in constant time."""
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _path() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
