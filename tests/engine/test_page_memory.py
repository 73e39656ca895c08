"""The copies between pages and host memory. They need torch alone, so the CUDA path runs wherever there is a GPU."""

import numpy as np
import pytest
import torch

from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.staging import StagedMemory, WholePages

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
FORMAT = KvFormat("weights", "tokenizer", "vllm", "bfloat16", 16, 3 * 64 + 16, "layout", whole_pages=True)


def span(*pages):
    return PageSpan("job", 0, 16 * len(pages) - 1, pages)


@pytest.mark.parametrize("device", ["cpu", CUDA])
async def test_pages_move_whole_between_memories_laid_out_differently(device):
    torch.manual_seed(0)
    layer_first = [
        torch.randint(256, (layers, 8, size), dtype=torch.uint8, device=device) for layers, size in ((3, 64), (1, 16))
    ]
    source = [region.transpose(0, 1) for region in layer_first]
    target = [torch.zeros(region.shape, dtype=torch.uint8, device=device) for region in source]
    sender, receiver = StagedMemory(FORMAT, WholePages(source)), StagedMemory(FORMAT, pages := WholePages(target))

    (data,) = await sender.read(span(5, 2))
    kept = data.copy()
    await sender.read(span(0, 1))
    assert np.array_equal(data, kept)  # a buffer is not reused while its chunk is on its way
    await receiver.write(span(1, 6), [data])
    pages.copy_page(6, 7)

    assert data.nbytes == 2 * pages.page_bytes == 2 * (3 * 64 + 16)
    for ours, theirs in zip(target, source, strict=True):
        assert torch.equal(ours[[1, 6, 7]], theirs[[5, 2, 2]])
        assert not ours[[0, 2, 3, 4, 5]].any()


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("offset", "stride", "size"), [(0, 16, 12), (2, 16, 8), (0, 9, 8), (8, 24, 16)])
def test_pages_move_whatever_they_are_aligned_to(device, offset, stride, size):
    memory = (torch.arange(offset + 4 * 2 * stride, device=device) % 251).to(torch.uint8)
    region = memory.as_strided((4, 2, size), (2 * stride, stride, 1), offset)
    pages, expected = WholePages([region]), memory.clone()
    flat = torch.empty(2 * pages.page_bytes, dtype=torch.uint8, device=device)
    expected.as_strided(region.shape, region.stride(), offset)[[0, 2]] = region[[3, 1]]

    pages.gather([3, 1], 32, flat)
    pages.scatter([0, 2], 32, flat)

    assert torch.equal(memory, expected)
