"""What background jobs may have of a step's time and of the prefix cache. Both engines follow it."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from kvbaton_core.rates import Pace, StepRates

T = TypeVar("T")
_STEP_GROWTH = 0.25  # of a step of other streams
_TPOT_SHARE = 0.7  # of the target; the rest is for the prompts that those streams will meet


def spare_seconds(rates: StepRates, tpot: float, streams: int, context: int) -> float:
    """Returns the time that background work may add to a step of so many other streams.

    With none, the step is held to the TPOT target, since a request that arrives has to wait for its end.
    """
    step, target = rates.decode_step(streams, context), rates.reachable_tpot(tpot)
    return min(_STEP_GROWTH * step, _TPOT_SHARE * target - step) if streams else target - step


def share_step(
    pace: Pace, others: list[int], contexts: Mapping[T, int], depth: int, most_tokens: int
) -> tuple[list[T], int]:
    """Returns the background streams that join a step, oldest first, and the prompt tokens that fit after those.

    `others` and `contexts` have the lengths of the step's other streams and of the background ones. `depth` is where
    the next background chunk starts. A step that has nothing else always gets some work.
    """
    rates = pace.rates
    if not rates.per_token:
        return ([], 0) if others else (list(contexts), most_tokens)
    seconds, joining = spare_seconds(rates, pace.tpot, len(others), sum(others)), list[T]()
    for stream, context in contexts.items():
        cost = rates.per_stream + context * rates.per_context_token
        if cost <= seconds or not (others or joining):
            joining.append(stream)
            seconds -= cost
    streams = len(others) + len(joining)
    if seconds >= most_tokens * rates.prompt_token(depth):
        return joining, most_tokens
    tokens = rates.tokens_within(seconds, depth, streams)  # never 0, so it may not fit
    added = rates.step(tokens, tokens * depth, streams, 0) - rates.decode_step(streams, 0)
    fits = added <= seconds or math.isclose(added, seconds)
    return joining, min(tokens, most_tokens) if fits or not streams else 0


class BackgroundPages:
    """The cached pages that only background jobs have used. They are evicted first, so a batch flushes no cache."""

    def __init__(self) -> None:
        self.pages: set[int] = set()
        self._released: OrderedDict[int, None] = OrderedDict()  # oldest first; some are in use again

    def note_computed(self, pages: Iterable[int]) -> None:
        self.pages.update(pages)

    def note_release(self, pages: Sequence[int], by_background: bool) -> None:
        if not by_background:
            self.pages.difference_update(pages)
            return
        for page in filter(self.pages.__contains__, reversed(pages)):  # a page must outlast those that follow it
            self._released[page] = None
            self._released.move_to_end(page)

    def take(self, most: int, is_evictable: Callable[[int], bool]) -> list[int]:
        """Returns the next pages to evict, and forgets them."""
        taken: list[int] = []
        while self._released and len(taken) < most:
            page, _ = self._released.popitem(last=False)
            if page in self.pages and is_evictable(page):
                self.pages.remove(page)
                taken.append(page)
        return taken
