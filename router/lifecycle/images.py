"""Turns a prompt's images into tokens. Only a worker has the model's own processor, so the router asks one."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

import xxhash
from grpc import StatusCode
from grpc.aio import AioRpcError

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.hashing import image_hash
from kvbaton_core.jobs import Image
from kvbaton_core.rpc.wire import pack_images, unpack_images
from kvbaton_core.stubs.worker_pb2 import ImagePrompt
from router.workers.directory import WorkerDirectory
from router.workers.state import WorkerState

logger = logging.getLogger(__name__)
_MOST_TRIES = 2  # so that a file which crashes its decoder does not go round all the workers


async def expand_images(
    directory: WorkerDirectory, prompt: list[int], files: Sequence[bytes], tenant: str
) -> tuple[list[int], tuple[Image, ...]]:
    """Returns the prompt with each image's tokens in place of its placeholder, and the images. Raises if it cannot."""
    images = await asyncio.to_thread(lambda: [Image(image_hash(data, tenant), data) for data in files])
    request, asked = ImagePrompt(prompt=prompt, images=pack_images(images)), list[WorkerState]()
    while len(asked) < _MOST_TRIES and (worker := _choose(directory, images[0], asked)):
        asked.append(worker)
        try:
            reply = await worker.connection.expand(request)
        except AioRpcError as error:
            if error.code() is StatusCode.INVALID_ARGUMENT:
                raise invalid(error.details() or "", "messages") from None
            logger.warning("worker %s did not read a request's images: %s", worker.record.id, error.details())
            continue
        placed = zip(unpack_images(reply.images), files, strict=True)
        return list(reply.prompt), tuple(replace(image, data=data) for image, data in placed)
    if asked or not directory.usable():
        raise KvbatonError(StatusCode.UNAVAILABLE, "no worker could read the images")
    raise invalid("this model's workers take no images, which need a vision model and --engine vllm", "messages")


def images_within(images: Sequence[Image], length: int) -> tuple[int, tuple[Image, ...]]:
    """Returns the length of the longest prefix that has at most `length` tokens and cuts no image, and its images."""
    length = next((image.start for image in images if image.start < length < image.end), length)
    return length, tuple(image for image in images if image.end <= length)


def _choose(directory: WorkerDirectory, first: Image, asked: list[WorkerState]) -> WorkerState | None:
    """Picks a prefill worker by the first image, so that each turn of a conversation asks the one that has the rest."""

    def preference(worker: WorkerState) -> tuple[bool, int]:
        return worker.record.role == "prefill", xxhash.xxh3_64_intdigest(first.hash + worker.record.id.encode())

    able = (worker for worker in directory.usable() if worker.connection.takes_images and worker not in asked)
    return max(able, key=preference, default=None)
