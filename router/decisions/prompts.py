"""Builds the prompt for a state and a question, and finds the one token that stands for each option."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, takewhile
from string import ascii_uppercase

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.decisions.question import MAX_OPTIONS, Layout, Option, Question
from kvbaton_core.errors import invalid
from router.processing.chat import Chat, Message
from router.processing.tokenizer import PromptTokenizer

_WORDING = 1  # count it up with any change to a prompt, so that older calibrations are refused
_LEAD_IN = "Answer: "  # without it, a small model starts a sentence and not an option
_ENDING_CHARACTERS = 32  # enough to have the last tokens come out as they do in the whole text
_ANSWER_CHARACTERS = 64
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True)
class LabelledPrompt:
    """A prompt, with the next token that would pick each option."""

    prompt: list[int]
    label_ids: list[int]
    """In the order of the question's options, however they were shown."""
    lettered: bool
    """Whether the options got letters, since their names start alike."""


class DecisionPrompts:
    """Builds decision prompts for one model. It is safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        parts = (_WORDING, checkpoint.weights_hash, checkpoint.tokenizer_hash, tokenizer.template.source)
        self.fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def build(self, state: str, question: Question, layout: Layout, shift: int, context_len: int) -> LabelledPrompt:
        """Returns the prompt that shows the options from number `shift` on, and round to the start."""
        shown = question.options[shift:] + question.options[:shift]
        wording, answers, lettered = self._phrase(question, shown)
        parts = [wording, f"Text: {state}"]
        text = self._as_chat("\n\n".join(parts if layout == "question_first" else reversed(parts)))
        ending = text[-_ENDING_CHARACTERS:]
        bare, *answered = self._encode([ending, *(ending + answer for answer in answers)])
        lead, labels = _split_at_divergence(answered)
        if len(set(labels)) < len(answers):
            raise invalid("this model's tokenizer has no token of its own for each answer")
        # An answer may join up with the end of the text, as a word does with the space before it.
        kept = shared_length([bare, lead])
        tokens = self._tokenizer.encode(text, context_len, add_special_tokens=not self._tokenizer.template.source)
        prompt = tokens[: len(tokens) - len(bare) + kept] + lead[kept:]
        return LabelledPrompt(prompt, labels[-shift:] + labels[:-shift], lettered)

    def _phrase(self, question: Question, shown: Sequence[Option]) -> tuple[str, list[str], bool]:
        """Returns the question's text, the answer that would pick each option, and whether those are letters."""
        lettered = False
        if question.type == "noul":
            answers = [side.name.title() for side in shown]
            lines = [f"{side.name.title()}: {side.description}" for side in shown if side.description]
            lines.append(f"Answer {' or '.join(answers)}.")
        else:
            heading, noun = ("Options:", "option") if question.type == "choice" else ("Levels:", "level")
            entries = [_entry(question, option) for option in shown]
            names = [option.name for option in shown] if question.type == "choice" else entries
            if self._have_distinct_first_tokens(names):  # a small model does far better with these than with letters
                lines = [heading, *(f"- {entry}" for entry in entries), f"Answer with one {noun}."]
            else:
                names, lettered = self._letters_for(len(shown)), True
                lines = [heading, *map("{}. {}".format, names, entries), f"Answer with the letter of one {noun}."]
            answers = [_answer(name) for name in names]
        return "\n".join(filter(None, [question.instructions, *lines])), answers, lettered

    def _have_distinct_first_tokens(self, names: list[str]) -> bool:
        lead, labels = _split_at_divergence(self._encode([_answer(name) for name in names]))
        said = self._tokenizer.decode(lead).strip()
        return len(set(labels)) == len(names) and said.endswith(_LEAD_IN.strip())

    def _letters_for(self, count: int) -> list[str]:
        if count > len(self._letters):
            raise invalid(
                f"it has {count} options, and this model's tokenizer has one-token letters for {len(self._letters)}; "
                "ask with fewer, or give them names that each start with another token"
            )
        return self._letters[:count]

    @cached_property
    def _letters(self) -> list[str]:
        """A to Z, then AA to ZZ, leaving out any that is not one token."""
        codes = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
        spelled = self._encode([_answer(code) for code in codes])
        return [code for code, ids in zip(codes, spelled, strict=True) if ids[:-1] == spelled[0][:-1]][:MAX_OPTIONS]

    def _as_chat(self, content: str) -> str:
        """Renders a user's turn. Special tokens are broken up, or a state could end it and answer for the model."""
        content = self._special_tokens.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], content)
        if not self._tokenizer.template.source:
            return f"{content}\n\n"
        return self._tokenizer.template.render(Chat([Message("user", content)], thinking=False))[0]

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        spellings = {*(token.content for token in added if token.special), *self._tokenizer.marker_ids}
        return re.compile("|".join(map(re.escape, sorted(spellings))) or "(?!)")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """Returns the length of the sequences' common prefix."""
    pairs = zip(min(sequences, key=list), max(sequences, key=list), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _split_at_divergence(answers: list[list[int]]) -> tuple[list[int], list[int]]:
    """Returns the tokens that all the answers start with, and the next token of each."""
    length = min(shared_length(answers), min(map(len, answers)) - 1)
    return answers[0][:length], [answer[length] for answer in answers]


def _answer(name: str) -> str:
    return _LEAD_IN + name.strip()[:_ANSWER_CHARACTERS]


def _entry(question: Question, option: Option) -> str:
    if question.type == "score":
        return option.description
    return f"{option.name}: {option.description}" if option.description else option.name
