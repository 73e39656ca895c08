"""Checks that pages from all over a large cache are read and written exactly."""

import random
from collections.abc import AsyncIterator, Iterator

import numpy as np
import torch
from torch import Tensor

from kvbaton_core.kv.staging import WholePages
from scripts.gpu_check.device import GIB, Device, pages_in_chunk, span_of
from scripts.gpu_check.lines import Line, judged


async def check_copies(device: Device) -> AsyncIterator[Line]:
    sizes = device.sizes
    cache_bytes = sizes.cache_bytes
    if device.is_gpu:
        free_bytes, _ = torch.cuda.mem_get_info(device.place)
        cache_bytes = min(cache_bytes, free_bytes - GIB)
        if cache_bytes < 4.25 * GIB:
            yield Line("skipped", "page copies", f"they need 5.25 GiB free, and there are {free_bytes / GIB:.1f}")
            return
    words = torch.empty(cache_bytes // 8, dtype=torch.int64, device=device.place)
    # With the smaller pages a chunk has more than 16, for which torch picks another kernel.
    yield await copy_pages(device, words, sizes.layer_bytes, layers_first=True)
    yield await copy_pages(device, words, sizes.layer_bytes // 8, layers_first=False)


async def copy_pages(device: Device, words: Tensor, layer_bytes: int, layers_first: bool) -> Line:
    """Reads pages from all over the cache, and writes them back inverted.

    Each 8-byte word holds its own position, so the expected bytes come from arithmetic, and not from torch's indexing.
    """
    layers, layer_words = device.sizes.layers, layer_bytes // 8
    page_count = len(words) // (layers * layer_words)
    page_stride = layer_words if layers_first else layers * layer_words
    layer_stride = page_count * layer_words if layers_first else layer_words
    for piece, positions in numbered(words):
        piece.copy_(positions)
    device.cuda.synchronize(device.place)
    shape, strides = (page_count, layers, layer_bytes), (8 * page_stride, 8 * layer_stride, 1)
    cache = WholePages([words.view(torch.uint8).as_strided(shape, strides)])

    # The pages on both sides of each offset at which a 32-bit count of bytes or of words wraps.
    at_limits = {(1 << bits) // (8 * page_stride) % page_count for bits in (31, 32, 34, 35)}
    chosen = {0, page_count - 1} | at_limits | {max(0, page - 1) for page in at_limits}
    pages = list(chosen | set(random.Random(0).sample(range(page_count), min(250, page_count // 2))))
    random.Random(0).shuffle(pages)
    in_page = np.add.outer(np.arange(layers) * layer_stride, np.arange(layer_words)).ravel()

    misread = 0
    async with device.memory(cache, cache.page_bytes) as memory:
        for start in range(0, len(pages), count := pages_in_chunk(memory.format)):
            span = span_of(pages[start : start + count])
            expected = np.add.outer(np.array(span.pages) * page_stride, in_page).ravel()
            (data,) = await memory.read(span)
            misread += int(np.count_nonzero(data.view(np.int64) != expected))
            data.view(np.int64)[:] = ~expected
            await memory.write(span, [data])
    inverted = untouched = 0
    for piece, positions in numbered(words):
        inverted += int((piece == ~positions).sum())
        untouched += int((piece == positions).sum())
    moved = len(pages) * len(in_page)
    miswritten = max(abs(moved - inverted), len(words) - inverted - untouched)
    return judged(
        misread == miswritten == 0,
        f"page copies, {'layers' if layers_first else 'pages'} first",
        f"{len(pages)} pages of a {words.nbytes / GIB:.2f} GiB cache: "
        f"{misread} words read wrong, {miswritten} written wrong",
    )


def numbered(words: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the cache in pieces that are small enough for any kernel, each with the positions of its words."""
    for start in range(0, len(words), size := 1 << 24):
        piece = words[start : start + size]
        yield piece, torch.arange(start, start + len(piece), device=words.device)
