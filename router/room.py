"""Whether a request could start now, and where."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvbaton_core.settings import PlacementMode
from router.booking import added_kv
from router.placement import Candidate, place
from router.request import Request
from router.view import ClusterView

# A worker's own queue is first come, first served, so it is kept just long enough that the worker never runs dry.
_PROMPTS_AHEAD = 4
_STEPS_AHEAD = 4


class Room(NamedTuple):
    workers: Sequence[Candidate] = ()
    """The one that reads the prompt and the one that writes the answer, or none if the request must wait."""
    awaited: str | None = None
    """The worker whose pages it waits for."""


def find_room(
    view: ClusterView, mode: PlacementMode, request: Request, candidates: list[Candidate], kept: Collection[str] = ()
) -> Room:
    """The best placement if it has room, or else the best that has. The `kept` workers' pages are for others."""

    def can_read(candidate: Candidate) -> bool:
        member = view.members[candidate.id]
        return member.prompts < _PROMPTS_AHEAD or member.prefill_load < _STEPS_AHEAD * member.record.step_tokens

    def can_hold(candidate: Candidate) -> bool:
        member = view.members[candidate.id]
        capacity = member.record.page_count * member.record.kv_format.block_size
        share = max(capacity - member.others_decode_load, capacity / view.router_count)
        fits = not member.kv_load or member.kv_load + added_kv(member, request, candidate) <= share
        return fits and candidate.fits_answer and candidate.id not in kept

    def best(among: list[Candidate]) -> Room:
        placement = place(len(request.prompt), request.sampling.max_tokens, among, mode)
        by_id = {candidate.id: candidate for candidate in among}
        reader, writer = by_id[placement.prefill], by_id[placement.decode]
        if not can_hold(writer):
            return Room(awaited=writer.id)
        return Room((reader, writer)) if can_read(reader) else Room()

    if not any(candidate.fits_answer for candidate in candidates):
        return Room()
    if (first := best(candidates)).workers:
        return first
    if mode != "colocated" and _has_both_pools(candidates):
        free = [each for each in candidates if (can_read if each.role == "prefill" else can_hold)(each)]
        return best(free) if _has_both_pools(free) else first
    free = [each for each in candidates if can_read(each) and can_hold(each)]
    return best(free) if free else first


def _has_both_pools(candidates: list[Candidate]) -> bool:
    return len({each.role for each in candidates if each.role == "prefill" or each.fits_answer}) == 2
