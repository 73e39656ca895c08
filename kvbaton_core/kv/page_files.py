"""KV pages in a file, and the threads that wait for the disk in a worker's or a rank's place.

A file has one part for each shard: 4,096 bytes that start with an 8-byte checksum for each page, and then the pages. A
checksum covers the page's key and shard too, so a page passes only as the very block that is asked for.
"""

import asyncio
import errno
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from kvbaton_core.kv.buffers import ALIGNMENT, KvBytes, aligned_bytes
from kvbaton_core.tasks import within

SUFFIX = ".kv"
READ_SECONDS = 2.0  # a request waits for a read
WRITE_SECONDS = 10.0
THREADS = 4
_CHECKSUM_BYTES = 8
_DIRECT = getattr(os, "O_DIRECT", 0)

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
    return shards * ALIGNMENT + pages * page_bytes


async def write_pages(span: FileSpan, pages: list[Page]) -> None:
    """Writes the pages, or raises `DiskError`. After a stall, a thread may still read them."""
    await on_disk(f"{span.disk}-write", WRITE_SECONDS, _write, span, pages)


async def read_pages(span: FileSpan, pages: list[Page]) -> None:
    """Fills and checks the pages, or raises `DiskError` or `BadFileError`. After a stall, they may yet be filled."""
    await on_disk(f"{span.disk}-read", READ_SECONDS, _read, span, pages)


async def on_disk(threads: str, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """Runs a function on one of the named threads. Raises `DiskError` if it fails with `OSError`, or takes too long."""
    call = [partial(function, *arguments)]
    try:
        return await within(asyncio.wrap_future(_pool(threads).submit(lambda: call.pop()())), seconds)
    except OSError as error:  # of which TimeoutError is one
        raise DiskError(error.strerror or f"it did not answer in {seconds:g} s") from None
    finally:
        call.clear()  # behind threads that hang, it would stay in the pool's queue with its buffers


@cache
def _pool(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, name)


def _write(span: FileSpan, pages: list[Page]) -> None:
    header, checksums = aligned_bytes(ALIGNMENT), _checksums(span, pages)
    header.data[: len(checksums)] = checksums
    if not _move(span, os.pwritev, os.O_WRONLY | os.O_CREAT, header, pages):
        raise DiskError("a write was cut short, as on a full disk")


def _read(span: FileSpan, pages: list[Page]) -> None:
    header = aligned_bytes(ALIGNMENT)
    try:
        is_whole = _move(span, os.preadv, os.O_RDONLY, header, pages)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EISDIR, errno.ESTALE):  # the last is NFS's, for a file just removed
            raise BadFileError("it is missing") from None
        raise
    if not is_whole:
        raise BadFileError("it is cut short")
    if not header.tobytes().startswith(_checksums(span, pages), span.first_page * _CHECKSUM_BYTES):
        raise BadFileError("a page's checksum is wrong")


def _move(span: FileSpan, call: Callable[..., int], flags: int, header: KvBytes, pages: list[Page]) -> bool:
    """Reads or writes a shard's header and these pages, and returns whether every byte was moved.

    The page cache would take several times the processor's time, and the host's memory. But only some file systems can
    do without it, and only for aligned buffers.
    """
    page_bytes, pieces = sum(map(len, pages[0])), [piece for page in pages for piece in page]
    header_at = span.shard * file_bytes(span.file_pages, page_bytes, shards=1)
    pages_at = header_at + file_bytes(span.first_page, page_bytes, shards=1)

    def attempt(flags: int) -> bool:
        file = os.open(span.path, flags, 0o600)
        try:
            moved_bytes = call(file, [header], header_at) + call(file, pieces, pages_at)
        finally:
            os.close(file)
        return moved_bytes == file_bytes(len(pages), page_bytes, shards=1)

    with suppress(OSError):
        if attempt(flags | _DIRECT):
            return True
    return attempt(flags)


def _checksums(span: FileSpan, pages: list[Page]) -> bytes:
    import xxhash  # here, since `make gpu-check` uses the memories with nothing but torch and NumPy

    checksums = b""
    for key, page in zip(span.keys, pages, strict=True):
        digest = xxhash.xxh3_64(key + span.shard.to_bytes(2))
        for piece in page:
            digest.update(piece.data)
        checksums += digest.digest()
    return checksums
