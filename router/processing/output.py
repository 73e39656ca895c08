"""Turns a request's tokens into chunks for the client. It holds the answer so far, so it outlives any placement."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer

from kvbaton_core.jobs import FinishReason, PromptLogprobs, Token
from kvbaton_core.results import Chunk, join_calls
from router.processing.detokenizer import Detokenizer, StopFilter
from router.processing.logprobs import Spellings, prompt_chunks, token_logprobs
from router.processing.parsers.answer import AnswerParser, Parsed
from router.processing.parsers.markup import AnswerFormat, Markup
from router.processing.parsers.response_template import ResponseTemplateParser
from router.processing.request import Request


@dataclass(slots=True)
class _ChoiceState:
    detokenizer: Detokenizer
    stop_filter: StopFilter
    parser: AnswerParser | ResponseTemplateParser | None
    tokens: list[int] = field(default_factory=list)
    finished: bool = False


class OutputProcessor:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.token_count = 0
        self.finished = False
        self.unscored = 0 if request.sampling.prompt_logprobs is None else len(request.prompt) - 1
        """How many tokens at the prompt's end still lack the log probabilities that were asked for."""
        self._request = request
        self._spellings = Spellings(tokenizer)
        preceding = () if request.is_chat else request.prompt  # a chat's answer is a text of its own
        self._choices = [
            _ChoiceState(
                Detokenizer(tokenizer, preceding),
                StopFilter(request.stop),
                _parser_for(request.markup),
            )
            for _ in range(request.choice_count)
        ]

    def unfinished(self) -> dict[int, list[int]]:
        """Returns the tokens so far of each choice that has not ended, from which another worker can carry on."""
        return {index: list(choice.tokens) for index, choice in enumerate(self._choices) if not choice.finished}

    def add_prompt_logprobs(self, scored: PromptLogprobs) -> list[Chunk]:
        """Returns chunks for the rows that are new. A worker that takes over starts the prompt again."""
        length = len(self._request.prompt)
        if not scored.start <= (start := length - self.unscored) < scored.end:
            return []
        self.unscored = length - scored.end
        return list(prompt_chunks(self._request.id, scored.between(start, scored.end), self._spellings))

    def add(self, token: Token) -> Chunk | None:
        """Returns the token's chunk, or None if it is not the next one due, as when in flight at a stop string."""
        choice = self._choices[token.choice]
        if choice.finished or token.position != len(choice.tokens):
            return None
        if self.unscored:
            raise RuntimeError(f"a worker left out the log probabilities of {self.unscored} prompt tokens")
        choice.tokens.append(token.token_id)
        self.token_count += 1
        text = self._text(choice, token)
        reason = FinishReason.STOP if choice.stop_filter.matched else token.finish_reason
        if reason:
            choice.finished = True
            self.finished = all(each.finished for each in self._choices)
        reasoning, text, calls = _parse(choice, text, reason)
        parser = choice.parser
        called = reason is FinishReason.STOP and parser and parser.call_count and not parser.left_call_open
        return Chunk(
            request_id=self._request.id,
            choice=token.choice,
            text=text,
            token_ids=[token.token_id],
            logprobs=token_logprobs(token, self._spellings),
            finish_reason="tool_calls" if called else reason.value if reason else None,
            reasoning=reasoning,
            tool_calls=calls,
            stop_string=choice.stop_filter.matched,
        )

    def replay(self, index: int, token_id: int) -> list[Chunk]:
        """Returns the chunks that a choice's next token gave on an earlier router, with any end of thinking."""
        position = len(self._choices[index].tokens)
        reason = self._request.sampling.finish_reason(token_id, position + 1)
        chunk = self.add(Token("", index, position, token_id, reason))
        return [chunk, *self.end_thinking(index)] if chunk else []

    def end_thinking(self, index: int) -> list[Chunk]:
        """Writes the end of a choice's thinking for the model, if it has used its budget. Returns the chunks."""
        choice, markup, sampling = self._choices[index], self._request.markup, self._request.sampling
        start = len(choice.tokens)
        is_due = markup.thinking_budget and start >= markup.thinking_budget
        has_room = start + len(markup.thinking_end) < sampling.max_tokens
        if not (is_due and has_room and all(each.tokens for each in self._choices)):  # a new job starts all or none
            return []
        if choice.finished or choice.detokenizer.is_holding or not (choice.parser and choice.parser.can_end_thinking):
            return []
        logprob = None if sampling.logprobs is None else 0.0
        tokens = (Token("", index, start + at, id_, logprob=logprob) for at, id_ in enumerate(markup.thinking_end))
        return [chunk for token in tokens if (chunk := self.add(token))]

    def _text(self, choice: _ChoiceState, token: Token) -> str:
        text = ""
        if token.finish_reason is not FinishReason.STOP:
            text = choice.detokenizer.push(token.token_id) + self._request.markup.hidden_markers.get(token.token_id, "")
        if token.finish_reason:
            text += choice.detokenizer.flush()
        if len(choice.tokens) > self._request.sampling.min_tokens:
            text = choice.stop_filter.push(text)
        return text + choice.stop_filter.flush() if token.finish_reason else text


def _parser_for(markup: Markup) -> AnswerParser | ResponseTemplateParser | None:
    if markup.response_template:
        return ResponseTemplateParser(markup)
    return None if markup.format == AnswerFormat() else AnswerParser(markup)


def _parse(choice: _ChoiceState, text: str, reason: FinishReason | None) -> Parsed:
    """Splits new text into reasoning, content and tool calls."""
    if not choice.parser:
        return Parsed("", text, [])
    parsed = choice.parser.push(text)
    if not reason:
        return parsed
    held = choice.parser.finish(cut_off=reason is FinishReason.LENGTH or bool(choice.stop_filter.matched))
    return Parsed(parsed.reasoning + held.reasoning, parsed.text + held.text, join_calls(parsed.calls + held.calls))
