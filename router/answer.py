"""A request's answer as it grows: tokens in, chunks for the client out. It outlives any one placement."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer

from kvbaton_core.jobs import FinishReason, Token
from kvbaton_core.results import Chunk, Logprob, TokenLogprobs
from router.request import Request
from router.text_stream import Detokenizer, StopFilter


@dataclass(slots=True)
class _Choice:
    detokenizer: Detokenizer
    stop_filter: StopFilter
    tokens: list[int] = field(default_factory=list)
    finished: bool = False


class Answer:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        preceding = () if request.is_chat else request.prompt  # a chat's answer is a text of its own
        self._choices = [
            _Choice(Detokenizer(tokenizer, preceding), StopFilter(request.stop)) for _ in range(request.choice_count)
        ]

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices)

    @property
    def token_count(self) -> int:
        return sum(len(choice.tokens) for choice in self._choices)

    def unfinished(self) -> dict[int, list[int]]:
        """What a worker needs to carry on: the tokens so far of each choice that has not ended."""
        return {index: list(choice.tokens) for index, choice in enumerate(self._choices) if not choice.finished}

    def add(self, token: Token) -> Chunk | None:
        """Returns None for a token that is not the next one due, such as one that was on its way at a stop string."""
        choice = self._choices[token.choice]
        if choice.finished or token.position != len(choice.tokens):
            return None
        choice.tokens.append(token.token_id)
        text = self._text(choice, token)
        reason = FinishReason.STOP if choice.stop_filter.stopped else token.finish_reason
        choice.finished = reason is not None
        return Chunk(
            request_id=self._request.id,
            choice=token.choice,
            text=text,
            token_ids=[token.token_id],
            logprobs=self._logprobs(token),
            finish_reason=reason.value if reason else None,
        )

    def _text(self, choice: _Choice, token: Token) -> str:
        text = "" if token.finish_reason is FinishReason.STOP else choice.detokenizer.push(token.token_id)
        if token.finish_reason:
            text += choice.detokenizer.flush()
        if len(choice.tokens) > self._request.sampling.min_tokens:
            text = choice.stop_filter.push(text)
        return text + choice.stop_filter.flush() if token.finish_reason else text

    def _logprobs(self, token: Token) -> list[TokenLogprobs]:
        if token.logprob is None:
            return []
        top = sorted(token.top_logprobs.items(), key=lambda item: (-item[1], item[0]))
        chosen, *alternatives = (
            Logprob(token_id, self._tokenizer.decode([token_id], skip_special_tokens=False), logprob)
            for token_id, logprob in [(token.token_id, token.logprob), *top]
        )
        return [TokenLogprobs(chosen, alternatives)]
