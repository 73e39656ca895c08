"""Whether a request could start now, and where."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvbaton_core.settings import PlacementMode
from router.insight.record import Shortage
from router.scheduling.auto import choose, shortlist, unpaired_as_decode
from router.scheduling.booking import added_kv
from router.scheduling.least_loaded import Candidate, Reason, place
from router.scheduling.load import Load, Loads, Shape

# A worker's own queue is first come, first served, so it is kept just long enough that the worker never runs dry.
_PROMPTS_AHEAD = 4
_STEPS_AHEAD = 4
MOST_OVERTAKING = _PROMPTS_AHEAD - 1
"""While a router has fewer decisions than this on workers, another joins a full queue. So few cannot keep it full."""
# Past a token gap of both of these, one more stream adds next to no throughput, and makes every other one later.
_MOST_GAP_IN_TARGETS = 2
_MOST_GAP_IN_LONE_STEPS = 5
_LEAST_STREAMS = 8


class Room(NamedTuple):
    workers: Sequence[Candidate] = ()
    """The one that reads the prompt and the one that writes the answer, or none if the request must wait."""
    awaited: str | None = None
    """The worker on which it waits for room to write."""
    reason: Reason = "setting"
    holder: Candidate | None = None
    """A worker with a longer cached prefix, which the reader is to fetch."""

    @property
    def booked_as(self) -> tuple[Candidate, Candidate]:
        """The workers, with the reader as it will be after its fetch."""
        reader, writer = self.workers
        if not self.holder:
            return reader, writer
        warm = replace(reader, uncached_tokens=self.holder.uncached_tokens, prefix=self.holder.prefix)
        return warm, warm if writer is reader else writer


def find_room(
    view: Loads[Load],
    mode: PlacementMode,
    request: Shape,
    candidates: list[Candidate],
    kept: Collection[str] = (),
    overtakes: bool = False,
) -> Room:
    """The best placement if it has room, or else the best that has. The `kept` workers' pages are for others."""
    members = view.workers

    def can_read(candidate: Candidate) -> bool:
        member = members[candidate.id]
        is_short = member.prompts < _PROMPTS_AHEAD or member.prefill_load < _STEPS_AHEAD * member.record.step_tokens
        return is_short or overtakes

    def can_write(candidate: Candidate) -> bool:
        if not candidate.fits_answer or candidate.id in kept:
            return False
        member = members[candidate.id]
        return not member.kv_load or (_has_pages(view, member, request, candidate) and _has_time(view, member))

    def best(among: list[Candidate]) -> Room:
        placement = place(request.sampling.max_tokens, among, mode)
        by_id = {candidate.id: candidate for candidate in among}
        reader, writer = by_id[placement.prefill], by_id[placement.decode]
        if not can_write(writer):
            return Room(awaited=writer.id)
        return Room((reader, writer), reason=placement.reason) if can_read(reader) else Room()

    if not any(candidate.fits_answer for candidate in candidates):
        return Room()
    if mode == "auto" and request.sampling.max_tokens > 1:
        listed = shortlist(candidates)
        if all(members[each.id].record.step_cost.per_token for each in listed):
            choice = choose(view, request, unpaired_as_decode(listed, candidates), can_read, can_write)
            if not choice and listed is not candidates:
                measured = [each for each in candidates if members[each.id].record.step_cost.per_token]
                choice = choose(view, request, unpaired_as_decode(measured, candidates), can_read, can_write)
            if choice:
                return Room((choice.reader, choice.writer), None, choice.reason, choice.holder)
            return best(candidates)
    if mode == "auto":
        candidates = unpaired_as_decode(candidates, candidates)
    if (first := best(candidates)).workers:
        return first
    if mode != "colocated" and request.sampling.max_tokens == 1:  # it needs nothing of the decode pool
        candidates = [each for each in candidates if each.role == "prefill"] or candidates
    if mode != "colocated" and _has_both_pools(candidates):
        free = [each for each in candidates if (can_read if each.role == "prefill" else can_write)(each)]
        return best(free) if _has_both_pools(free) else first
    free = [each for each in candidates if can_read(each) and can_write(each)]
    return best(free) if free else first


def shortage(view: Loads[Load], room: Room) -> Shortage:
    """What a request that found no room is waiting for."""
    if not room.awaited:
        return "prefill"
    return "decode_memory" if _has_time(view, view.workers[room.awaited]) else "decode_time"


def _has_pages(view: Loads[Load], member: Load, request: Shape, candidate: Candidate) -> bool:
    capacity = member.record.page_count * member.record.kv_format.block_size
    share = max(capacity - member.others_decode_load, capacity / view.router_count)
    return member.kv_load + added_kv(member, request, candidate) <= share


def _has_time(view: Loads[Load], member: Load) -> bool:
    """Like pages, a router's share is what the others leave, but never less than an even one."""
    if member.streams < _LEAST_STREAMS:
        return True
    rates, routers = member.record.step_cost, view.router_count
    together = rates.decode_step(member.streams + member.others_streams, member.decode_load + member.others_decode_load)
    gap = min(together, rates.decode_step(member.streams * routers, member.decode_load * routers))
    return gap <= max(_MOST_GAP_IN_TARGETS * view.tpot, _MOST_GAP_IN_LONE_STEPS * rates.base)


def _has_both_pools(candidates: list[Candidate]) -> bool:
    return len({each.role for each in candidates if each.role == "prefill" or each.fits_answer}) == 2
