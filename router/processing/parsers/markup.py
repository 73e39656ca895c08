"""How models mark their thinking and their tool calls in the text that they write."""

from dataclasses import dataclass, field
from enum import Enum, auto

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Thought(Enum):
    """Whether the prompt ends inside a thinking block, or the model may still open one."""

    NONE = auto()
    MAY_OPEN = auto()
    OPEN = auto()


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a model writes `{"name": ..., <arguments_key>: {...}}`. With no markers, calls are the whole answer."""

    arguments_key: str
    open: str = ""
    close: str = ""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA = CallFormat("parameters")
LLAMA_CALL_TOKEN = "<|python_tag|>"
MARKERS = (THINK_OPEN, THINK_CLOSE, HERMES.open, HERMES.close, LLAMA_CALL_TOKEN)


@dataclass(frozen=True, slots=True)
class Markup:
    """The thinking and tool-call markers to parse in one request's answer."""

    thought: Thought = Thought.NONE
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    hidden_markers: dict[int, str] = field(default_factory=dict)
    """The markers that are special tokens, by id. The detokenizer leaves these out."""

    @property
    def markers(self) -> list[str]:
        thinking = [] if self.thought is Thought.NONE else [THINK_OPEN, THINK_CLOSE]
        return thinking + ([self.calls.open, self.calls.close] if self.calls else [])
