"""`split` and `colocated` placement, by counting tokens: those that each worker has cached, and those booked on it."""

from collections.abc import Sequence
from operator import attrgetter

from kvbaton_core.settings import PlacementMode
from router.scheduling.interface import Candidate, Placement, Reason


def least_loaded(max_tokens: int, candidates: Sequence[Candidate], mode: PlacementMode) -> Placement:
    """Returns the least loaded pair of workers, or one worker if the mode or the workers allow no pair.

    It ignores capacity, and treats `auto` as `split`. Some candidate must fit the answer.
    """
    fitting = [each for each in candidates if each.fits_answer]
    if mode == "colocated":
        return _colocated(fitting, "setting")
    prefill_pool = sorted([each for each in candidates if each.role == "prefill"], key=attrgetter("compute_cost"))
    decode_pool = sorted([each for each in fitting if each.role == "decode"], key=attrgetter("receive_cost"))
    if prefill_pool and max_tokens == 1:
        return _colocated(prefill_pool[:1], "one_token")
    for decode in decode_pool:
        for prefill in prefill_pool:
            if prefill.can_send_to(decode):
                return Placement(prefill, decode)
    return _colocated(fitting, "no_pair")


def _colocated(candidates: Sequence[Candidate], reason: Reason) -> Placement:
    best = min(candidates, key=attrgetter("compute_cost"))
    return Placement(best, best, reason)
