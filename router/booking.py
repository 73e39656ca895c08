"""The load that one placement puts on its workers, and whether they have room for another."""

from kvbaton_core.settings import PlacementMode
from router.placement import Candidate
from router.request import Request
from router.view import ClusterView, Member

_USUAL_ANSWER_TOKENS = 256  # max_tokens is often the whole context, which says nothing about the load to come
# A worker's own queue is first come, first served, so it is kept just long enough that the worker never runs dry.
_PROMPTS_AHEAD = 4
_STEPS_AHEAD = 4


def answer_tokens(request: Request) -> int:
    """A guess, for all its choices."""
    return request.choice_count * min(request.sampling.max_tokens, _USUAL_ANSWER_TOKENS)


def has_room(view: ClusterView, mode: PlacementMode, request: Request) -> bool:
    """Whether some worker could soon read the prompt, and some worker has the pages to write the answer."""
    members = view.usable()
    readers, writers = ([each for each in members if each.record.role == role] for role in ("prefill", "decode"))
    if mode == "colocated" or not readers or not writers:
        readers = writers = members
    tokens = len(request.prompt) + answer_tokens(request)
    return any(map(_can_read, readers)) and any(_can_hold(each, tokens, view.router_count) for each in writers)


def _can_read(member: Member) -> bool:
    return member.prompts < _PROMPTS_AHEAD or member.prefill_load < _STEPS_AHEAD * member.record.step_tokens


def _can_hold(member: Member, tokens: int, router_count: int) -> bool:
    capacity = member.record.page_count * member.record.kv_format.block_size
    share = max(capacity - member.others_decode_load, capacity / router_count)
    return not member.kv_load or member.kv_load + tokens <= share


class Booking:
    """Made at the moment of placing, so that the next placement sees it. Releasing twice is harmless."""

    def __init__(self, view: ClusterView, request: Request, prefill: Candidate, decode: Candidate) -> None:
        self._view = view
        self.prefill = view.members[prefill.id]
        self.decode = view.members[decode.id]
        self._prompt_tokens = prefill.uncached_tokens
        self._cached_tokens = len(request.prompt) - decode.uncached_tokens
        self._context_tokens = len(request.prompt) + answer_tokens(request)
        self.prefill.prompts += 1
        self.prefill.prefill_load += self._prompt_tokens
        self.decode.decode_load += self._context_tokens
        self.decode.kv_load += self._context_tokens - self._cached_tokens

    def note_token(self, position: int, count: int = 1) -> None:
        """The last of `count` tokens in a row."""
        self._release_prompt()
        if (beyond := min(count, position + 1 - _USUAL_ANSWER_TOKENS)) > 0:
            self._context_tokens += beyond
            self.decode.decode_load += beyond
            self.decode.kv_load += beyond

    def release(self) -> None:
        self._release_prompt()
        self.decode.decode_load -= self._context_tokens
        self.decode.kv_load -= self._context_tokens - self._cached_tokens
        self._context_tokens = self._cached_tokens = 0
        self._view.on_room()

    def _release_prompt(self) -> None:
        if self._prompt_tokens:  # never 0 while booked, since a prompt's last token is always computed
            self.prefill.prompts -= 1
            self.prefill.prefill_load -= self._prompt_tokens
            self._prompt_tokens = 0
            self._view.on_room()
