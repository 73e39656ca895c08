"""Checks a chat's images against the limits. It reads only their headers, and leaves the pixels to a worker."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

from kvbaton_core.errors import invalid
from router.errors import ContextError, FieldError
from router.processing.chat import Message

MAX_IMAGES = 64
MAX_BYTES = 12 << 20  # in base64, the most that a request's body holds
MAX_PIXELS = 50_000_000  # a phone's largest photo
MAX_TOTAL_PIXELS = 250_000_000
_MOST_READS = 20_000


class RefusedImageError(FieldError):
    """The model cannot take one of a chat's images. Some agents drop it from their history when they are told so."""

    def __init__(self, message: str) -> None:
        super().__init__("messages", message)


def check_images(messages: Sequence[Message]) -> None:
    """Raises unless all are within the limits. Too much in all is a `ContextError`, at which agents shorten a chat."""
    images = [image for message in messages for image in message.images]
    _check_total(len(images), MAX_IMAGES, "images")
    _check_total(sum(len(image.data) for image in images), MAX_BYTES, "bytes of images")
    for index, message in enumerate(messages):
        offsets = [0, *(image.offset for image in message.images), len(message.content)]
        if offsets != sorted(offsets):
            limit = f"at most the {len(message.content)} characters of its content"
            raise invalid(f"the offsets of the images in message {index} must be in order, and {limit}", "messages")
    pixels = sum(_pixels(image.data, f"image {number}") for number, image in enumerate(images, 1))
    _check_total(pixels, MAX_TOTAL_PIXELS, "pixels of images")


def _check_total(total: int, limit: int, what: str) -> None:
    if total > limit:
        raise ContextError(f"the chat has {total} {what}, and the limit is {limit}")


class _Header(BytesIO):
    """A file that allows few reads. Pillow would step through megabytes of padding in Python, a byte at a time."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise ValueError(f"its header has more than the limit of {_MOST_READS} pieces")
        return super().read(size)


def _pixels(data: bytes, what: str) -> int:
    """Returns an image's pixels, whatever type its sender gave it. `Image.open` would apply a limit of its own."""
    from PIL import GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    readers: dict[bytes, Any] = {
        b"\x89PNG": PngImagePlugin.PngImageFile,
        b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
        b"RIFF": WebPImagePlugin.WebPImageFile,
        b"GIF8": GifImagePlugin.GifImageFile,
    }
    if not (reader := next((reader for magic, reader in readers.items() if data.startswith(magic)), None)):
        raise RefusedImageError(f"{what} is not a PNG, JPEG, WebP or GIF file")
    try:
        width, height = reader(_Header(data)).size
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise RefusedImageError(f"{what} cannot be read as {reader.format}: {str(error)[:200]}") from None
    if width * height > MAX_PIXELS:
        raise RefusedImageError(f"{what} has {width} by {height} pixels, and the limit is {MAX_PIXELS} pixels")
    return int(width * height)
