"""Reads a request's body within bounds. It is taken for JSON whatever its content type, as `curl -d` needs."""

import asyncio
import codecs
import zlib
from collections.abc import Callable
from typing import TypeVar

from backports import zstd
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from kvbaton_core.errors import invalid
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES, UPLOAD_SECONDS
from router.api.http.fields import Fields
from router.errors import FieldError, HttpError
from router.processing.json_input import parse_object
from router.processing.offload import Intake, off_loop, off_loop_if_large

Body = TypeVar("Body", bound=Fields)
T = TypeVar("T")

_ENCODINGS = ("gzip", "deflate", "zstd")
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32


async def read(request: Request, kind: type[Body], convert: Callable[[Body, int], T]) -> tuple[Body, T]:
    """Returns the validated body and `convert(body, size_bytes)`. A large one is parsed off the event loop."""
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding not in ("", "identity", *_ENCODINGS):
        raise HttpError(415, f"Content-Encoding {encoding[:50]} is not supported; gzip, deflate and zstd are")

    def parse(data: bytes) -> tuple[Body, T]:
        try:
            body = kind.model_validate(parse_object(data.removeprefix(codecs.BOM_UTF8), "the body"))
        except ValidationError as error:
            raise FieldError.first_in(error) from None
        return body, convert(body, len(data))

    with Intake() as intake:
        sent = await _receive(request, intake)
        data = await off_loop(len(sent), lambda: _inflate(sent, encoding)) if encoding in _ENCODINGS else sent
        intake.grow_to(len(data))
        return await off_loop_if_large(len(data), lambda: parse(data))


async def _receive(request: Request, intake: Intake) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for piece in request.stream():
                _check_size(len(data) + len(piece))
                intake.grow_to(len(data) + len(piece))
                data += piece
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within the limit of {UPLOAD_SECONDS} s") from None
    except ClientDisconnect:
        raise invalid("the connection closed before the end of the body") from None
    return bytes(data)


def _inflate(data: bytes, encoding: str) -> bytes:
    decompressor = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        plain = decompressor.decompress(data, MAX_MESSAGE_BYTES + 1)
    except (zlib.error, zstd.ZstdError) as error:
        raise invalid(f"the body cannot be decompressed: {error}") from None
    _check_size(len(plain))
    return plain


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HttpError(413, f"the body is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
