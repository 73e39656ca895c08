"""Who may use the router: API keys for inference, and the cluster secret for admin calls."""

import hashlib
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.rpc.secret import WHERE_IT_IS, same


@dataclass(slots=True)
class Tls:
    """The certificate chain and private key, in PEM, that both ports give to each new connection."""

    certificates: bytes
    key: bytes = field(repr=False)
    _context: ssl.SSLContext | None = field(default=None, init=False, repr=False, compare=False)

    def use(self, certificates: bytes, key: bytes) -> None:
        self._context = server_context(certificates, key)
        self.certificates, self.key = certificates, key

    def context(self) -> ssl.SSLContext:
        """Returns a context for the HTTP port, which follows `use`."""
        self.use(self.certificates, self.key)
        # Loading a new pair into one context would leave the old in it too, if their keys are of different kinds.
        listening = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        listening.sni_callback = lambda connection, *_: setattr(connection, "context", self._context)
        return listening

    def grpc_credentials(self) -> grpc.ServerCredentials:
        """Returns credentials for the gRPC port, which follow `use`."""
        given = self.key, self.certificates

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            before, given = given, (self.key, self.certificates)
            return None if given == before else grpc.ssl_server_certificate_configuration([given])

        first = grpc.ssl_server_certificate_configuration([given])
        return grpc.dynamic_ssl_server_credentials(first, fetch)  # type: ignore[arg-type]  # None keeps the last


def server_context(certificates: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as folder:  # `ssl` reads files only
        chain, private = Path(folder, "chain.pem"), Path(folder, "key.pem")
        chain.write_bytes(certificates)
        private.write_bytes(key)
        context.load_cert_chain(chain, private, lambda: b"")  # or an encrypted key would wait for a terminal
    return context


class Authenticator:
    def __init__(self, api_keys: dict[str, str], admin_token: str) -> None:
        """`api_keys` maps keys to tenants, and an empty tenant is the key's own. With no keys, anyone may call."""
        self._admin_token = admin_token
        self.has_keys = bool(api_keys)
        """Whether callers need a key. It never changes, so no reload can let anonymous callers in."""
        self.use(api_keys)

    def use(self, api_keys: dict[str, str]) -> None:
        """Replaces the keys. Requests that were let in with the old ones run to their end."""
        self._tenants = {_digest(key): tenant_of(key, name) for key, name in api_keys.items()}

    def tenant(self, authorization: str, api_key: str = "") -> str:
        """Returns the tenant for the `authorization` and `x-api-key` headers, or raises if neither has a right key.

        Anthropic's clients may send both, with a placeholder in one.
        """
        if not self.has_keys:
            return ""
        scheme, _, bearer = authorization.strip().partition(" ")
        keys = [key.strip() for key in (bearer if scheme.lower() == "bearer" else "", api_key) if key]
        if not keys:
            message = "this cluster needs an API key: --api-key, KVBATON_API_KEY, or `Authorization: Bearer KEY`"
            raise KvbatonError(StatusCode.UNAUTHENTICATED, message)
        # Digests are compared, and not keys, so timing tells nothing about a key.
        found = [self._tenants[digest] for digest in map(_digest, keys) if digest in self._tenants]
        if not found:
            raise KvbatonError(StatusCode.UNAUTHENTICATED, "the API key is wrong")
        return found[0]

    def has_tenant(self, tenant: str) -> bool:
        return tenant in self._tenants.values()

    def check_is_no_group_key(self, tenant: str) -> None:
        """Raises if this would be the tenant of a key that has a named one instead."""
        if (own := self._tenants.get(tenant.removeprefix("key "), tenant)) != tenant:
            name = own.removeprefix("group ")
            raise invalid(f"that key belongs to the tenant {name}, whose keys share their KV; give --tenant {name}")

    def is_admin(self, token: str) -> bool:
        return same(token, self._admin_token)

    def require_admin(self, token: str) -> None:
        if not self.is_admin(token):
            problem = "the one given is another cluster's" if token else "none was given"
            message = f"this needs the cluster secret, and {problem}; it is in {WHERE_IT_IS}"
            raise KvbatonError(StatusCode.UNAUTHENTICATED, message)


def tenant_of(key: str, name: str) -> str:
    """Returns a key's tenant as caches and records know it. With no name, the key is its own tenant."""
    return f"group {name}" if name else f"key {_digest(key)}"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
