"""One tenant's stored responses, kept in the registry so that every router finds them.

A record has only its own turn's items and names the turns before it, so a conversation's size grows as its text does.
A large field that responses repeat from their requests, such as `tools`, is stored apart, and once for a conversation.
"""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from grpc import StatusCode
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from kvbaton_core.errors import KvbatonError
from kvbaton_core.registry.interface import Registry, RegistryError, StoredResponse
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES
from kvbaton_core.settings import Settings
from router.api.http.responses.items import Item, Reference, as_messages, item_id, read_items, response_id_in
from router.errors import FieldError
from router.processing.json_input import Json
from router.processing.offload import off_loop_if_large

logger = logging.getLogger(__name__)
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
_READ_AT_ONCE = 32
_REPEATED = ("instructions", "tools", "tool_choice", "text", "metadata")
_MOST_INLINE_BYTES = 256


class NotStoredError(Exception):
    """A response is not in the store. The message says why that may be."""


class _Apart(BaseModel):
    """Where a field's value is stored."""

    id: str
    digest: str
    size_bytes: int


class _Record(BaseModel):
    version: Literal[1, 2] = 1
    """2 if it has an image, which a release that knows only 1 cannot read."""
    earlier: list[str]
    """The ids of the last few responses before it, oldest first. The oldest of those names the ones before that."""
    input: list[Json]
    response: Json
    apart: dict[str, _Apart] = {}
    """The fields that `response` lacks."""


@dataclass(slots=True)
class Conversation:
    """The stored turns that lead up to a response, and its own."""

    ids: list[str] = field(default_factory=list)
    records: list[_Record] = field(default_factory=list)
    size_bytes: int = 0

    def items(self, with_last_output: bool = True) -> list[Json]:
        turns = [items for record in self.records for items in (record.input, record.response["output"])]
        return [item for items in (turns if with_last_output else turns[:-1]) for item in items]


class ResponseStore:
    def __init__(self, registry: Registry, settings: Settings, tenant: str) -> None:
        self._registry = registry
        self._limit_bytes = int(settings.stored_responses or 0)
        self._seconds = settings.stored_response_seconds
        self._owner = hashlib.sha256(f"responses of {tenant}".encode()).hexdigest()[:32]

    @property
    def enabled(self) -> bool:
        return bool(self._limit_bytes)

    async def save(self, response: Json, given: list[Item], before: Conversation, size_bytes: int) -> bool:
        """Stores a response with the input items of its own turn. Returns False if it could not."""

        known = {each.digest: each for record in before.records for each in record.apart.values()}
        new_values: dict[str, bytes] = {}  # by id

        def pack() -> bytes:
            items = [item.as_json() for item in given]
            for index, item in enumerate(items):
                if not (item.get("id") and isinstance(item["id"], str)):
                    item["id"] = item_id(item["type"], response["id"], f"in{index}")
            record = _Record(earlier=before.ids[-_READ_AT_ONCE:], input=items, response=dict(response))
            if any(message.images for message in as_messages(given)):
                record.version = 2
            for name in _REPEATED:
                if len(value := to_json(response[name])) > _MOST_INLINE_BYTES:
                    if (digest := hashlib.sha256(value).hexdigest()[:32]) not in known:
                        known[digest] = _Apart(id=f"{response['id']}.{name}", digest=digest, size_bytes=len(value))
                        new_values[known[digest].id] = value
                    record.apart[name] = known[digest]
                    del record.response[name]
            return record.model_dump_json().encode()

        data = await off_loop_if_large(size_bytes, pack)
        if before.size_bytes + len(data) + sum(each.size_bytes for each in known.values()) > self._limit_bytes:
            logger.warning("%s is not stored: its conversation is larger than stored_responses", response["id"])
            return False
        # A value comes after the record that brought it, so that it is not dropped while its conversation can go on.
        kept = before.ids + [each.id for each in known.values() if each.id not in new_values]
        try:
            for id_, packed in ({response["id"]: data} | new_values).items():
                stored = StoredResponse(id_, packed, kept)
                await self._registry.store_response(self._owner, stored, self._limit_bytes, self._seconds)
                kept = [*kept, id_]
        except RegistryError as error:
            logger.warning("%s is not stored: %s", response["id"], error)
            return False
        return True

    async def response(self, response_id: str) -> Json:
        (record,), _ = await self._read([response_id])
        with _reaching_registry():
            ids = [each.id for each in record.apart.values()]
            values = [value for value in await self._registry.responses(self._owner, ids) if value] if ids else []
        if len(values) < len(ids):
            raise self._missing(response_id)
        parsed = await off_loop_if_large(sum(map(len, values)), lambda: [*map(from_json, values)])
        return record.response | dict(zip(record.apart, parsed, strict=True))

    async def conversation(self, response_id: str) -> Conversation:
        found, wanted = Conversation(), [response_id]
        while wanted:
            records, size_bytes = await self._read(wanted, f", which {response_id} continues," if found.ids else "")
            found = Conversation(wanted + found.ids, records + found.records, found.size_bytes + size_bytes)
            wanted = records[0].earlier
        return found

    async def resolve(self, items: list[Item]) -> tuple[list[Item], int]:
        """Returns the items with each reference replaced by what it refers to, and the bytes that this adds."""
        uses = Counter(item.id for item in items if isinstance(item, Reference))
        holders, found, added_bytes = sorted({response_id_in(id_) for id_ in uses}), dict[str, Json](), 0
        for start in range(0, len(holders), _READ_AT_ONCE):
            try:
                records, _ = await self._read(holders[start : start + _READ_AT_ONCE])
            except NotStoredError as error:
                raise FieldError("input", f"input has an item_reference, but {error}") from None
            for stored in Conversation(records=records).items():
                if count := uses.pop(stored["id"], 0):
                    found[stored["id"]] = stored
                    added_bytes += count * len(to_json(stored))
            if added_bytes > MAX_MESSAGE_BYTES:
                raise FieldError("input", f"input refers to more than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        if uses:
            raise FieldError("input", f"input refers to the item {min(uses)!r}, which is not stored")
        by_id = {item.id: item for item in await off_loop_if_large(added_bytes, lambda: read_items([*found.values()]))}
        return [by_id[item.id] if isinstance(item, Reference) else item for item in items], added_bytes

    async def delete(self, response_id: str) -> None:
        self._check(response_id)
        with _reaching_registry():
            if not await self._registry.delete_response(self._owner, response_id):
                raise self._missing(response_id)

    async def _read(self, ids: list[str], aside: str = "") -> tuple[list[_Record], int]:
        """Returns the records and their size. `aside` says, in an error, why one was needed."""
        for id_ in ids:
            self._check(id_, aside)
        with _reaching_registry():
            found = await self._registry.responses(self._owner, ids)
        if None in found:
            raise self._missing(ids[found.index(None)], aside)
        packed = [data for data in found if data]
        size_bytes = sum(map(len, packed))
        try:
            return await off_loop_if_large(size_bytes, lambda: [*map(_Record.model_validate_json, packed)]), size_bytes
        except ValidationError:  # as in a rollout; the client's next try may reach a newer router
            raise KvbatonError(StatusCode.UNAVAILABLE, "a newer kvbaton stored this response") from None

    def _check(self, response_id: str, aside: str = "") -> None:
        if not (self.enabled and _RESPONSE_ID.fullmatch(response_id)):
            raise self._missing(response_id, aside)

    def _missing(self, response_id: str, aside: str = "") -> NotStoredError:
        reason = "this cluster stores none unless stored_responses is set, so send the whole conversation as input"
        if self.enabled:
            limits = f"{self._seconds:g} s (stored_response_seconds) and {self._limit_bytes} bytes (stored_responses)"
            reason = f"it was never stored, has been deleted, or fell outside the limits of {limits}"
        return NotStoredError(f"the response {response_id[:100]!r}{aside} was not found: {reason}")


@contextmanager
def _reaching_registry() -> Iterator[None]:
    try:
        yield
    except RegistryError:
        raise KvbatonError(StatusCode.UNAVAILABLE, "stored responses cannot be reached: the registry is away") from None
