"""KV pages in a file, and the threads that wait for the disk in a worker's or a rank's place.

A file has all the pages of one shard, then those of the next. Each page follows an 8-byte checksum, which covers its
key and its shard too. So a page passes only as the very block that is asked for, whatever its file is called.
"""

import asyncio
import errno
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import xxhash

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.tasks import within

SUFFIX = ".kv"
READ_SECONDS = 2.0  # a request waits for a read
WRITE_SECONDS = 10.0
THREADS = 4
_CHECKSUM_BYTES = 8

T = TypeVar("T")
Page = list[KvBytes]
"""The pieces of one page, in order."""


class DiskError(Exception):
    """The file system has failed or stalled."""


class BadFileError(Exception):
    """A file is missing, or does not hold the pages that are asked for."""


@dataclass(frozen=True, slots=True)
class FileSpan:
    """Consecutive pages of one file."""

    disk: str
    """Names the threads to use, so that a disk that stalls holds up no other."""
    path: str
    keys: Sequence[bytes]
    """For each page, all that it must be: its format, and its block's hash."""
    file_pages: int
    first_page: int = 0
    shard: int = 0


def file_bytes(pages: int, page_bytes: int, shards: int) -> int:
    return pages * (page_bytes + shards * _CHECKSUM_BYTES)


async def write_pages(span: FileSpan, pages: list[Page]) -> None:
    """Writes the pages, or raises `DiskError`. After a stall, a thread may still read them."""
    await on_disk(f"{span.disk}-write", WRITE_SECONDS, _write, span, pages)


async def read_pages(span: FileSpan, pages: list[Page]) -> None:
    """Fills and checks the pages, or raises `DiskError` or `BadFileError`. After a stall, they may yet be filled."""
    await on_disk(f"{span.disk}-read", READ_SECONDS, _read, span, pages)


async def on_disk(threads: str, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """Runs a function on one of the named threads. Raises `DiskError` if it fails with `OSError`, or takes too long."""
    try:
        return await within(asyncio.wrap_future(_pool(threads).submit(function, *arguments)), seconds)
    except OSError as error:  # of which TimeoutError is one
        raise DiskError(error.strerror or f"it did not answer in {seconds:g} s") from None


@cache
def _pool(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, name)


def _write(span: FileSpan, pages: list[Page]) -> None:
    pieces = _interleave(_checksums(span, pages), pages)
    file = os.open(span.path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        if os.pwritev(file, pieces, _offset(span, pages)) != sum(map(len, pieces)):
            raise DiskError("a write was cut short, as on a full disk")
    finally:
        os.close(file)


def _read(span: FileSpan, pages: list[Page]) -> None:
    stored = [bytearray(_CHECKSUM_BYTES) for _ in pages]
    pieces = _interleave(stored, pages)
    try:
        with open(span.path, "rb", buffering=0) as file:  # noqa: PTH123
            size_bytes = os.preadv(file.fileno(), pieces, _offset(span, pages))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EISDIR, errno.ESTALE):  # the last is NFS's, for a file just removed
            raise BadFileError("it is missing") from None
        raise
    if size_bytes != sum(map(len, pieces)):
        raise BadFileError("it is cut short")
    if list(map(bytes, stored)) != _checksums(span, pages):
        raise BadFileError("a page's checksum is wrong")


def _offset(span: FileSpan, pages: list[Page]) -> int:
    return (span.shard * span.file_pages + span.first_page) * (_CHECKSUM_BYTES + sum(map(len, pages[0])))


def _interleave(checksums: Sequence[bytes | bytearray], pages: list[Page]) -> list[Any]:
    return [piece for checksum, page in zip(checksums, pages, strict=True) for piece in (checksum, *page)]


def _checksums(span: FileSpan, pages: list[Page]) -> list[bytes]:
    checksums = []
    for key, page in zip(span.keys, pages, strict=True):
        digest = xxhash.xxh3_64(key + span.shard.to_bytes(2))
        for piece in page:
            digest.update(piece.data)
        checksums.append(digest.digest())
    return checksums
