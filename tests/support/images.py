"""Image files, and a stand-in for a vision model's processor."""

import io
from dataclasses import replace

import PIL.Image
import PIL.ImageDraw

from kvbaton_core.image_processor import ImageError


def picture(colour, size=(64, 64), mode="RGB", background="white", **saving):
    """A file with a disc of one colour, which is a PNG unless a `format` is given."""
    image = PIL.Image.new(mode, size, background)
    PIL.ImageDraw.Draw(image).ellipse([size[0] // 8, size[1] // 8, size[0] * 7 // 8, size[1] * 7 // 8], colour)
    image.save(file := io.BytesIO(), **{"format": "PNG"} | saving)
    return file.getvalue()


class StandInProcessor:
    """Repeats each placeholder token, once for each pixel of its image's width. Set it as `engine.image_processor`.

    The built-in engine takes those tokens for text, so its answer does not depend on what an image shows.
    """

    def __init__(self, placeholder):
        self.placeholder = placeholder
        self.calls = 0

    async def expand(self, prompt, images):
        self.calls += 1
        if prompt.count(self.placeholder) != len(images):
            raise ImageError("the images do not fit the prompt that the chat template wrote")
        expanded, placed = [], []
        for token in prompt:
            start = len(expanded)
            if token == self.placeholder:
                image = images[len(placed)]
                expanded += [token] * _width(image.data, len(placed) + 1)
                placed.append(replace(image, data=b"", start=start, end=len(expanded)))
            else:
                expanded.append(token)
        return expanded, placed


def _width(data, number):
    try:
        return PIL.Image.open(io.BytesIO(data)).convert("RGB").width
    except OSError as error:
        raise ImageError(f"image {number} cannot be read: {error}") from None
