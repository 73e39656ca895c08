"""vLLM's own image processor, on a thread beside the engine's, with its results kept by each image's hash.

An image's *layout* is all that vLLM needs of it while its KV is at hand: which of its tokens are embeddings, and its
grid for M-RoPE. The layout travels with the job, so only a worker that runs the vision encoder needs the pixels.
"""

import asyncio
import io
import json
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import safetensors.torch
import torch
import xxhash
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.multimodal.media import ImageMediaIO
from vllm.utils.cache import LRUCache

from kvbaton_core.image_processor import ImageError
from kvbaton_core.jobs import Image, Job

_KNOWN_IMAGES = 4096
_TRIAL_SIZE = (224, 224)
_IS_EMBED, _SETTINGS = "kvbaton.is_embed", "kvbaton.settings"


class _Known(NamedTuple):
    """What is kept of an image after its pixels are evicted. It is enough to expand a prompt."""

    updates: Any
    """vLLM's description of the tokens that replace its placeholder."""
    grid: dict[str, torch.Tensor]


class _Entries(dict[str, tuple[Any, Any]]):
    """Stands in for vLLM's processor cache during one call. It maps a hash to the pixels and the prompt's updates."""

    def is_cached(self, keys: list[str]) -> list[bool]:
        return [key in self for key in keys]

    def get_and_update_item(self, entry: Any, key: str) -> tuple[Any, Any]:
        return self.setdefault(key, entry)

    def touch_sender_cache_item(self, key: str = "") -> None:
        """Does nothing, since nothing is evicted."""

    release_sender_touches = touch_sender_cache_item


class VllmImageProcessor:
    """Any thread may call it. Its one thread takes an image at a time, so requests take turns."""

    def __init__(self, config: Any) -> None:
        """Raises whatever the model's processor does if it cannot load, or cannot take a trial image."""
        model, multimodal = config.model_config, config.model_config.multimodal_config
        budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)  # it checks the step's size
        self._processor, self._most_images = budget.processor, budget.mm_limits["image"]
        self._most_embeddings = self._most_tokens = math.inf
        self._needs_grid = model.uses_mrope
        self._files = ImageMediaIO(**multimodal.media_io_kwargs.get("image", {}))
        self._settings = _hash_settings(Path(model.model), multimodal)
        self._lone_placeholder = self._processor.dummy_inputs.get_dummy_text({"image": 1})
        self._known = LRUCache(_KNOWN_IMAGES)
        self._pixels = MultiModalCache.get_lru_cache(multimodal.mm_processor_cache_gb, MultiModalKwargsItem)
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="images")

        PIL.Image.new("RGB", _TRIAL_SIZE).save(file := io.BytesIO(), "PNG")
        trial = Image(b"trial", file.getvalue())
        self._place(self._lone_placeholder, [trial], [self._learn(trial)])

    def fit_to(self, scheduler: Any) -> None:
        """Takes the limits on one image from vLLM's scheduler, which settles them as it starts."""
        self._most_embeddings = min(scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager.cache_size)
        if scheduler.scheduler_config.disable_chunked_mm_input:
            self._most_tokens = scheduler.max_num_scheduled_tokens

    async def expand(self, prompt: list[int], images: Sequence[Image]) -> tuple[list[int], list[Image]]:
        if len(images) > self._most_images:
            raise ImageError(f"the request has {len(images)} images, and the model's limit is {self._most_images}")
        known = [self._known_already(image) for image in images]
        for index, image in enumerate(images):
            try:
                known[index] = known[index] or await asyncio.wrap_future(self._thread.submit(self._learn, image))
            except Exception as error:  # decoders and processors raise all kinds, which vLLM wraps
                raise ImageError(f"image {index + 1} cannot be read: {error.__cause__ or error}") from None
        try:
            prompt, placed = await asyncio.wrap_future(self._thread.submit(self._place, prompt, images, known))
        except Exception as error:
            raise ImageError(f"the images do not fit the prompt that the chat template wrote: {error}") from None
        if reason := self.why_not(placed):
            raise ImageError(reason)
        return prompt, placed

    def why_not(self, images: Sequence[Image]) -> str | None:
        """Returns why this engine cannot take these images, or None. vLLM would wait for ever on one too large."""
        for number, image in enumerate(images, 1):
            tensors, length = _read_layout(image.layout), image.end - image.start
            if not torch.equal(tensors[_SETTINGS], self._settings):
                return "the worker's image processor has other settings than the one that read the images"
            if (count := _position(image).get_num_embeds()) > self._most_embeddings:
                return f"image {number} takes {count} tokens, and the encoder's limit is {self._most_embeddings}"
            if length > self._most_tokens:
                return f"image {number} takes {length} tokens, and a step has {self._most_tokens} (step_tokens)"
        return None

    def pixels(self, image: Image) -> Future[MultiModalKwargsItem]:
        """Returns the encoder's input, at once if it is cached."""
        if (cached := self._cached_pixels(image)) is None:
            return self._thread.submit(self._remake, image)
        done = Future[MultiModalKwargsItem]()
        done.set_result(cached)
        return done

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _known_already(self, image: Image) -> Any:
        with self._lock:
            return self._known.get(image.hash)

    def _cached_pixels(self, image: Image) -> MultiModalKwargsItem | None:
        with self._lock:
            return self._pixels.get(image.hash)

    def _learn(self, image: Image) -> _Known:
        return self._known_already(image) or self._process(image)[0]

    def _remake(self, image: Image) -> MultiModalKwargsItem:
        return self._cached_pixels(image) or self._process(image)[1]

    def _process(self, image: Image) -> tuple[_Known, MultiModalKwargsItem]:
        """Decodes one image as vLLM's server does, runs the processor on it, and caches the results."""
        entries = _Entries()
        result = self._apply(self._lone_placeholder, [image], [self._files.load_bytes(image.data)], entries)
        count = result["mm_placeholders"]["image"][0].get_num_embeds()
        if image.layout and count != (expected := _position(image).get_num_embeds()):  # it would raise inside a step
            raise ImageError(f"it takes {count} tokens here, and the prompt has {expected} for it")
        ((pixels, updates),) = entries.values()
        small = {name: each.data for name, each in pixels.items() if self._needs_grid and each.field.keep_on_cpu}
        known = _Known(updates, {name: torch.as_tensor(data).clone() for name, data in small.items()})
        with self._lock:
            self._known[image.hash] = known
            self._pixels.put_if_fits(image.hash, pixels)
        return known, pixels

    def _place(
        self, prompt: str | list[int], images: Sequence[Image], known: list[_Known]
    ) -> tuple[list[int], list[Image]]:
        entries = _Entries({image.hash.hex(): (None, it.updates) for image, it in zip(images, known, strict=True)})
        result, placed = self._apply(prompt, images, [None] * len(images), entries), []
        for image, it, place in zip(images, known, result["mm_placeholders"]["image"], strict=True):
            mask = {} if place.is_embed is None else {_IS_EMBED: place.is_embed}
            layout = safetensors.torch.save(it.grid | mask | {_SETTINGS: self._settings})
            placed.append(Image(image.hash, b"", place.offset, place.offset + place.length, layout))
        return result["prompt_token_ids"], placed

    def _apply(self, prompt: str | list[int], images: Sequence[Image], decoded: list[Any], entries: _Entries) -> Any:
        items = self._processor.info.parse_mm_data({"image": decoded})
        return self._processor(prompt, items, {"image": [image.hash.hex() for image in images]}, cache=entries)


def features_without_pixels(job: Job) -> list[MultiModalFeatureSpec]:
    """Returns vLLM's description of a job's images. An adapter may change the encoder, so it is in their names."""
    features, field = [], MultiModalBatchedField(keep_on_cpu=True)
    for image in job.images:
        grid = {name: data for name, data in _read_layout(image.layout).items() if name not in (_IS_EMBED, _SETTINGS)}
        item = MultiModalKwargsItem({name: MultiModalFieldElem(data, field) for name, data in grid.items()})
        features.append(MultiModalFeatureSpec(item, "image", image.hash.hex() + job.adapter, _position(image)))
    return features


def _position(image: Image) -> PlaceholderRange:
    return PlaceholderRange(image.start, image.end - image.start, _read_layout(image.layout).get(_IS_EMBED))


@lru_cache(256)
def _read_layout(layout: bytes) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(layout)


def _hash_settings(folder: Path, multimodal: Any) -> torch.Tensor:
    """Hashes what decides an image's pixels, besides its file. As a part of each layout, it is in the block hashes."""
    files = [path.read_text() for path in sorted(folder.glob("*processor_config.json"))]
    settings = json.dumps(
        [files, multimodal.mm_processor_kwargs, multimodal.media_io_kwargs], sort_keys=True, default=str
    )
    return torch.tensor(list(xxhash.xxh3_64_digest(settings.encode())), dtype=torch.uint8)
