"""Reads a URL that names Sentinels, for which redis-py has no form of its own."""

import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlencode

from redis.connection import parse_url

from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import join_address

_FORM = "redis+sentinel://[user:password@]host[:port][,host[:port]...]/service[/db][?options]"
_URL = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?P<user>[^/?#]*@)?(?P<hosts>[^/?#@]+)/(?P<service>[^/?#@]+)"
    r"(?P<db>/\d+)?/?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_USUAL_PORT = 26379
_CREDENTIALS = {"sentinel_username": "username", "sentinel_password": "password"}


@dataclass(frozen=True, slots=True)
class SentinelUrl:
    addresses: list[tuple[str, int]]
    service: str
    options: dict[str, Any] = field(repr=False)
    """For redis-py's connections to the Sentinels."""
    _around_primary: tuple[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self | None:
        """Returns None for a URL of another scheme. Its errors quote nothing, since any part may be a password's."""
        if "sentinel" not in url.partition(":")[0]:
            return None
        if not (parts := _URL.fullmatch(url)):
            raise _malformed()
        query = dict(parse_qsl(parts["query"] or ""))
        options: dict[str, Any] = {ours: query.pop(name) for name, ours in _CREDENTIALS.items() if name in query}
        before, after = f"{parts['scheme']}://{parts['user'] or ''}", f"{parts['db'] or ''}?{urlencode(query)}"
        if parts["scheme"] == "rediss":
            of_primary = parse_url(f"rediss://primary{after}")  # type: ignore[no-untyped-call]
            options |= {name: value for name, value in of_primary.items() if name.startswith("ssl_")} | {"ssl": True}
        return cls([*map(_address, parts["hosts"].split(","))], unquote(parts["service"]), options, (before, after))

    def primary_url(self, host: str, port: int) -> str:
        """Returns the plain URL of the primary at this address."""
        return join_address(host, port).join(self._around_primary)


def _address(text: str) -> tuple[str, int]:
    if not (host := _HOST.fullmatch(text)) or not 0 < (port := int(host["port"] or _USUAL_PORT)) < 1 << 16:
        raise _malformed()
    return host["ipv6"] or host["name"], port


def _malformed() -> SetupError:
    advice = "percent-encode any special characters in its passwords"
    return SetupError(f"the Sentinel URL is malformed; write {_FORM}, with rediss for TLS, and {advice}")
