"""Segments, the files of a tier, and the index that finds a prompt's among them.

A segment has up to `MOST_BLOCKS` consecutive blocks of one prompt. Its name is its path in the tier:

    <format>/<tenant>/<the first block's hash><the first digits of each later block's>.kv

So a listing of the folder is the whole index, and says how far into a segment a prompt still matches.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from kvbaton_core.hashing import HASH_BYTES
from kvbaton_core.kv.page_files import SUFFIX

MOST_BLOCKS = 32
_TAG_BYTES = 2  # a false match fails its checksum
_FIRST_DIGITS, _TAG_DIGITS = 2 * HASH_BYTES, 2 * _TAG_BYTES
FILE_NAME = re.compile(rf"[0-9a-f]{{{_FIRST_DIGITS}}}([0-9a-f]{{{_TAG_DIGITS}}}){{0,{MOST_BLOCKS - 1}}}\{SUFFIX}")


class Match(NamedTuple):
    """A segment that begins at a prompt's block `first`, and of which the blocks from `start` to `end` are wanted."""

    name: str
    first: int
    start: int
    end: int


def segment_name(format_id: str, cache_root: bytes, hashes: Sequence[bytes]) -> str:
    return f"{format_id}/{tenant_folder(cache_root)}/{hashes[0].hex()}{_join_tags(hashes[1:]).hex()}{SUFFIX}"


def tenant_folder(cache_root: bytes) -> str:
    """Returns the name of the folder for a tenant's KV under any adapter. The blocks' hashes keep adapters apart."""
    return cache_root[:HASH_BYTES].hex()


def block_count(name: str) -> int:
    return 1 + len(_tags(name)) // _TAG_DIGITS


def tenant_of(name: str) -> str:
    return name.split("/")[1]


class SegmentIndex:
    def __init__(self) -> None:
        self.size_bytes = 0
        self.sizes: dict[str, int] = {}
        """By segment name."""
        self._starts: dict[str, dict[bytes, tuple[str, ...]]] = {}  # names, by format and then by first hash

    def add(self, name: str, size_bytes: int) -> None:
        if name not in self.sizes:
            starts, first = self._place_of(name)
            starts[first] = (*starts.get(first, ()), name)
        self.size_bytes += size_bytes - self.sizes.get(name, 0)
        self.sizes[name] = size_bytes

    def remove(self, name: str) -> None:
        if name in self.sizes:
            self.size_bytes -= self.sizes.pop(name)
            starts, first = self._place_of(name)
            if others := tuple(each for each in starts.pop(first) if each != name):
                starts[first] = others

    def begins_with(self, format_id: str, block_hash: bytes) -> bool:
        """Returns whether any segment has this as its first block."""
        return block_hash in self._starts.get(format_id, ())

    def find(self, format_id: str, hashes: Sequence[bytes], block: int) -> Match | None:
        """Returns a segment that holds that block of the prompt, with as many of the next as it has."""
        starts = self._starts.get(format_id, {})
        for first in range(block, max(-1, block - MOST_BLOCKS), -1):
            if names := starts.get(hashes[first]):
                end, name = max((_end_of_match(name, hashes, first), name) for name in names)
                if end > block:
                    return Match(name, first, block, end)
        return None

    def cover(self, format_id: str, hashes: Sequence[bytes], block: int) -> list[Match]:
        """Returns the segments that hold the prompt from that block on, up to the first gap."""
        matches = []
        while block < len(hashes) and (match := self.find(format_id, hashes, block)):
            matches.append(match)
            block = match.end
        return matches

    def _place_of(self, name: str) -> tuple[dict[bytes, tuple[str, ...]], bytes]:
        format_id, _, file_name = name.split("/")
        return self._starts.setdefault(format_id, {}), bytes.fromhex(file_name[:_FIRST_DIGITS])


def _tags(name: str) -> str:
    return name[name.rindex("/") + 1 + _FIRST_DIGITS : -len(SUFFIX)]


def _end_of_match(name: str, hashes: Sequence[bytes], first: int) -> int:
    """Returns the first block of the prompt that the segment, which begins at `first`, does not have."""
    tags = bytes.fromhex(_tags(name))
    later = hashes[first + 1 : first + 1 + len(tags) // _TAG_BYTES]
    # A hash covers all before it, so the last two settle the usual case. One would match by chance too often.
    if tags[: len(later) * _TAG_BYTES].endswith(_join_tags(later[-2:])):
        return first + 1 + len(later)
    same_bytes = takewhile(bool, map(eq, tags, _join_tags(later)))
    return first + 1 + sum(same_bytes) // _TAG_BYTES


def _join_tags(hashes: Sequence[bytes]) -> bytes:
    return b"".join([each[:_TAG_BYTES] for each in hashes])
