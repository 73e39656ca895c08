"""The files that reload while a cluster runs: the API keys, the TLS pair and the tenants' policies."""

import contextlib
import os
import re
import ssl
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kvbaton_core.errors import SetupError
from kvbaton_core.tenants import TenantFile
from kvbaton_core.text_files import read_text
from router.api.auth import server_context

Setting = Literal["api_key_file", "tls_cert", "tenant_file"]
"""`tls_cert` stands for `tls_key` too, since the two change together."""

_LEAST_KEY_LENGTH = 16
# Strict, or a heading, a bullet or the `sales:` of `sales: KEY` would become a key that anyone could guess.
_KEY_IN_A_FILE = re.compile(rf"[\w.~+/-]{{{_LEAST_KEY_LENGTH},}}=*", re.ASCII)
_DATE_FAULTS = {9: "is not valid yet", 10: "has expired"}  # by OpenSSL's verification code


@dataclass(frozen=True, slots=True)
class AccessFile:
    """A file that says who may use the cluster, and how. Its content is plain values, which any release can read."""

    setting: Setting
    paths: tuple[Path, ...]
    """Absolute, but with links left as they are, since swapping a link is one way to change a file."""
    content: Any = field(repr=False)
    is_regular: bool = True
    """False for a pipe, which can be read only once."""

    @classmethod
    def read(cls, setting: Setting, *names: str | Path, keys: Collection[str] = ()) -> "AccessFile":
        """Reads and checks the file. `keys` are the API keys, which no message about a `tenant_file` may quote."""
        paths = tuple(map(absolute, names))
        content: object
        match setting:
            case "api_key_file":
                content = _read_keys(*paths)
            case "tls_cert":
                content = _read_tls(*paths)
            case "tenant_file":
                content = _read_tenants(paths[0], keys)
        return cls(setting, paths, content, all(map(_is_regular, paths)))

    @property
    def name(self) -> str:
        """The setting with its path. Two releases mean the same file if its name is the same."""
        return " and tls_key ".join([f"{self.setting} {self.paths[0]}", *map(str, self.paths[1:])])

    def describe_change(self, old: Any) -> str:
        """Returns how the content differs from `old`, with no secret in it. Raises if the change looks unmeant."""
        match self.setting:
            case "api_key_file":
                added, revoked = self.content.keys() - old.keys(), old.keys() - self.content.keys()
                last = next(reversed(self.content))
                if last in added and any(key.startswith(last) for key in revoked):
                    raise SetupError(f"{self.name} looks half-written: its last key is the beginning of one in force")
                return f"{len(added)} added, {len(revoked)} revoked, {len(self.content)} in all"
            case "tls_cert":
                if fault := _date_fault(*self.content):
                    raise SetupError(f"the certificate in tls_cert {self.paths[0]} {fault}")
                return "new connections get the new certificate"
            case "tenant_file":
                if not self.content:
                    raise SetupError(f"{self.name} is empty; to lift every limit, write `tenants: {{}}` in it")
                count = len(self.content.get("tenants", ()))
                return f"{count} named tenant{'s' * (count != 1)}"


def absolute(name: str | Path) -> Path:
    try:
        return Path(name).expanduser().absolute()
    except RuntimeError:
        raise SetupError(f"{name} begins with the home of a user who is not known here") from None


def keyless_tenants_warning(policies: dict[str, Any], api_keys: dict[str, str]) -> str:
    """Returns a warning about the tenants that have a policy and no key, or nothing if there are none."""
    if not (keyless := sorted(policies.get("tenants", {}).keys() - api_keys.values())):
        return ""
    shown = (f"{name[:8]}..." if _KEY_IN_A_FILE.fullmatch(name) else name[:100] for name in keyless[:10])  # maybe a key
    names = ", ".join(map(repr, shown)) + ", ..." * (len(keyless) > 10)
    return f"Warning: tenant_file names {names}, which no API key belongs to; is that a typo?"


def _is_regular(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises if the folder may not be read


def _read_keys(path: Path) -> dict[str, str]:
    """Returns each key's tenant. A line has a key, and then maybe its tenant."""
    keys: dict[str, str] = {}
    for number, line in enumerate(read_text(path, "api_key_file").splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        key, tenant = words[0], " ".join(words[1:])
        if not _KEY_IN_A_FILE.fullmatch(key):
            raise SetupError(
                f"line {number} of api_key_file {path} should begin with a key of at least {_LEAST_KEY_LENGTH} "
                "letters, digits or -._~+/, with no quotes or commas; a tenant may follow after a space, "
                "and # starts a comment"
            )
        if keys.setdefault(key, tenant) != tenant:
            raise SetupError(f"line {number} of api_key_file {path} gives a key to a second tenant")
    if not keys:
        raise SetupError(
            f"api_key_file {path} holds no key; write one on each line; to revoke the last, put a new one in its place"
        )
    return keys


def _read_tenants(path: Path, keys: Collection[str]) -> dict[str, Any]:
    text = read_text(path, "tenant_file") if _is_regular(path) else ""
    if any(key in text for key in keys if len(key) >= _LEAST_KEY_LENGTH):
        raise SetupError(f"tenant_file {path} has an API key in it; give the key a tenant, and name that instead")
    return TenantFile.read(path).model_dump(mode="json", exclude_unset=True)


def _read_tls(certificate_path: Path, key_path: Path) -> list[str]:
    certificates, key = read_text(certificate_path, "tls_cert"), read_text(key_path, "tls_key")
    try:
        # Two keys of different kinds load without complaint, and fail only in a handshake.
        _handshake(server_context(certificates.encode(), key.encode()), trusted=None)
    except ssl.SSLError as error:
        reason = "both must be PEM, and the key not encrypted"
        if re.search("MISMATCH|NO_CERTIFICATE_ASSIGNED|NO_SHARED_CIPHER", str(error)):
            reason = "they do not match"
        raise SetupError(f"cannot use tls_cert {certificate_path} and tls_key {key_path}: {reason}") from None
    except OSError as error:
        raise SetupError(f"cannot check tls_cert in the temporary folder: {error.strerror}") from None
    return [certificates, key]


def _date_fault(certificates: str, key: str) -> str | None:
    """Returns what a client would find wrong with the certificate's dates. `ssl` reads them only in a handshake."""
    try:
        _handshake(server_context(certificates.encode(), key.encode()), trusted=certificates)
    except ssl.SSLCertVerificationError as error:
        return _DATE_FAULTS.get(error.verify_code)
    return None


def _handshake(server: ssl.SSLContext, trusted: str | None) -> None:
    """Has a client greet the server in memory. It verifies the server only if given certificates to trust."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    if trusted:
        client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        client.load_verify_locations(cadata=trusted.encode("ascii", "ignore").decode())
    else:
        client.verify_mode = ssl.CERT_NONE
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(to_client, to_server), server.wrap_bio(to_server, to_client, server_side=True)
    for end in ends * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
