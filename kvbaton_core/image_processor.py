"""The interface between a worker's services and its model's image processor."""

from collections.abc import Sequence
from typing import Protocol

from kvbaton_core.engine.interface import Engine
from kvbaton_core.jobs import Image


class ImageError(Exception):
    """The model cannot take a request's images. The message is for the client."""


class ImageProcessor(Protocol):
    async def expand(self, prompt: list[int], images: Sequence[Image]) -> tuple[list[int], list[Image]]:
        """Returns the prompt with each image's tokens in place of its placeholder, and the images without their files.

        It holds up neither the event loop nor the engine. Raises `ImageError`.
        """


def image_processor_of(engine: Engine) -> ImageProcessor | None:
    """Returns an engine's `image_processor`, which only vLLM has, and only for a vision model."""
    return getattr(engine, "image_processor", None)
