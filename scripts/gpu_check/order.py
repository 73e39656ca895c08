"""Checks the order of the copies' streams and the passes', each against a control that must fail."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import torch
from torch import Tensor

from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.staging import CudaLane, StagedMemory
from scripts.gpu_check.device import Device, span_of
from scripts.gpu_check.lines import Line, judged

DELAY_CYCLES = 1_000_000_000  # about half a second, which is far longer than any copy


class NoFinalWait(CudaLane):
    """A control: it returns as soon as its copy is queued."""

    def _wait(self) -> None:
        pass


class WaitsForPass(CudaLane):
    """A control: it also waits for the stream of the passes."""

    def _wait(self) -> None:
        self._stream.wait_stream(self._cuda.default_stream(self._cache.device))
        super()._wait()


class DelayedPages:
    """Pages whose copies can be made to start late, so that a missing wait loses its race every time."""

    def __init__(self, device: Device) -> None:
        self.pages = device.small_cache()
        self.device = self.pages.device
        self.delay_cycles = 1
        self._cuda = device.cuda

    def gather(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        self._cuda._sleep(self.delay_cycles)
        self.pages.gather(pages, tokens, flat)

    def scatter(self, pages: Sequence[int], tokens: int, flat: Tensor) -> None:
        self._cuda._sleep(self.delay_cycles)
        self.pages.scatter(pages, tokens, flat)


ORDER_SPAN = span_of([2, 0])
OrderTrial = Callable[[Device, DelayedPages, StagedMemory], Awaitable[bool]]


async def write_filled(memory: StagedMemory, span: PageSpan, value: int) -> None:
    (buffer,) = memory.buffers_for(span, memory.size_bytes(span))
    buffer[:] = value
    await memory.write(span, [buffer])


def seen_by_pass(device: Device, cache: DelayedPages, seen: Tensor) -> Tensor:
    """Returns the span's bytes, as a pass that is launched now reads them."""
    with device.cuda.stream(device.passes):
        cache.pages.gather(ORDER_SPAN.pages, ORDER_SPAN.tokens, seen)
    device.passes.synchronize()
    return seen.cpu()


async def read_is_complete(device: Device, cache: DelayedPages, memory: StagedMemory) -> bool:
    await write_filled(memory, ORDER_SPAN, 1)
    device.cuda.synchronize(device.place)
    memory.ring.memory.reshape(-1, memory.format.shard_chunk_bytes)[:, : memory.size_bytes(ORDER_SPAN)] = 0
    cache.delay_cycles = DELAY_CYCLES
    (data,) = await memory.read(ORDER_SPAN)
    return bool((data == 1).all())


async def write_is_complete(device: Device, cache: DelayedPages, memory: StagedMemory) -> bool:
    seen = torch.empty(memory.size_bytes(ORDER_SPAN), dtype=torch.uint8, device=device.place)
    seen_by_pass(device, cache, seen)  # so that the second time allocates nothing
    cache.delay_cycles = DELAY_CYCLES
    await write_filled(memory, ORDER_SPAN, 1)
    return bool((seen_by_pass(device, cache, seen) == 1).all())


async def copies_overlap_pass(device: Device, cache: DelayedPages, memory: StagedMemory) -> bool:
    with device.cuda.stream(device.passes):
        device.cuda._sleep(DELAY_CYCLES)
    pass_ended = device.mark()
    await memory.write(ORDER_SPAN, await memory.read(ORDER_SPAN))
    return not pass_ended.query()


async def check_order(device: Device) -> AsyncIterator[Line]:
    async def holds(trial: OrderTrial, lane: type[CudaLane]) -> bool:
        cache = DelayedPages(device)
        async with device.memory(cache, cache.pages.page_bytes, lane) as memory:
            # A first use loads kernels and allocates, and either may wait for the whole device.
            await write_filled(memory, ORDER_SPAN, 0)
            await memory.read(ORDER_SPAN)
            device.cuda.synchronize(device.place)
            return await trial(device, cache, memory)

    trials: list[tuple[str, str, OrderTrial, type[CudaLane]]] = [
        ("read", "its bytes are in host memory when it returns", read_is_complete, NoFinalWait),
        ("write", "the next pass sees its bytes", write_is_complete, NoFinalWait),
        ("overlap", "a read and a write end before the pass in flight", copies_overlap_pass, WaitsForPass),
    ]
    for name, claim, trial, control in trials:
        real_holds, control_holds = await holds(trial, CudaLane), await holds(trial, control)
        control_text = "passes too, so this shows nothing" if control_holds else "fails, as it must"
        text = f"{claim}: {'yes' if real_holds else 'NO'}; the control {control_text}"
        yield judged(real_holds and not control_holds, f"stream order, {name}", text)
