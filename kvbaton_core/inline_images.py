"""Images as a chat's messages carry them: whole files, each at a place in the text."""

import binascii
from collections.abc import Iterable
from dataclasses import dataclass, field

INLINE_ONLY = "should be inline, in base64: the server fetches no URL and keeps no files"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_PREFIX = 256

Part = str | bytes
"""A text, or an image's file."""


@dataclass(frozen=True, slots=True)
class InlineImage:
    data: bytes = field(repr=False)
    offset: int = 0
    """How many characters of the message's content come before it."""


def join_parts(parts: Iterable[Part]) -> tuple[str, tuple[InlineImage, ...]]:
    """Returns a message's content and its images. Texts with no image between them are joined by a line break."""
    texts, images, length, follows_text = [], [], 0, False
    for part in parts:
        if isinstance(part, bytes):
            images.append(InlineImage(part, length))
        else:
            texts.append("\n" + part if follows_text else part)
            length += len(texts[-1])
        follows_text = isinstance(part, str)
    return "".join(texts), tuple(images)


def decode_image(text: str) -> bytes:
    """Returns the file in a data URL or in bare base64, which may be wrapped or unpadded. Raises `ValueError`."""
    start = text[:_LONGEST_PREFIX].lower()
    if ":" in start:
        prefix, is_base64, _ = start.partition(";base64,")
        if not (prefix.startswith("data:") and is_base64):
            raise ValueError(INLINE_ONLY)
        text = text.partition(",")[2]
    digits = text.encode().translate(_URL_SAFE, delete=b"= \t\r\n")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise ValueError("should be an image file's bytes in base64") from None
