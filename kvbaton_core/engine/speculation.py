"""Speculative decoding: chooses the draft tokens that are worth verifying in a step."""

from kvbaton_core.engine.lookup import PromptLookup
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.rates import StepRates, draft_pays

_UNMEASURED = StepRates(base=5, per_stream=1)
# Reading the weights overlaps with arithmetic, so a step's cost has a knee. The rates are a straight line, which makes
# drafts look cheap there. A batch is near that knee once its arithmetic comes to this share of the reading.
_NEAR_THE_KNEE = 0.5


def choose_drafts(streams: list[Sequence], most: int, rates: StepRates) -> dict[Sequence, list[int]]:
    """Returns each stream's drafts. It takes the likeliest first, while each raises the expected tokens per second.

    A memory-bound step can afford unlikely drafts, and a compute-bound one can afford none.
    """
    rates = rates if rates.base else _UNMEASURED
    if len(streams) > 1 and len(streams) * max(rates.per_stream, rates.per_token) >= _NEAR_THE_KNEE * rates.base:
        return {}
    guesses = [(chance, token, stream) for stream in streams for token, chance in _guesses(stream, most)]
    guesses.sort(key=lambda guess: -guess[0])  # stable, so each stream's stay in order
    context = sum(len(stream.tokens) for stream in streams)
    tokens, seconds = float(len(streams)), rates.decode_step(len(streams), context)
    drafts: dict[Sequence, list[int]] = {}
    for chance, token, stream in guesses:
        cost = rates.draft(len(stream.tokens))
        # A stream's later guesses are no likelier and cost the same, so none is taken once one has been passed over.
        if draft_pays(chance, cost, tokens, seconds):
            drafts.setdefault(stream, []).append(token)
            tokens, seconds = tokens + chance, seconds + cost
    return drafts


def _guesses(stream: Sequence, most: int) -> list[tuple[int, float]]:
    stream.lookup = stream.lookup or PromptLookup(stream.tokens)
    stream.lookup.catch_up(stream.tokens)
    # The step gives one token more than it accepts.
    return list(stream.lookup.guesses(min(most, stream.job.sampling.max_tokens - stream.generated_count - 1)))
