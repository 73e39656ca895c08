"""Tokenizes prompts. Only the router does this, once for each request."""

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from tokenizers import Tokenizer

from kvbaton_core.chat_templates import ChatTemplates
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from router.errors import ContextError
from router.processing.chat import Chat
from router.processing.parsers.markup import AnswerFormat, Markup
from router.processing.templates import ChatTemplate
from router.processing.vision_template import VisionTemplate, has_vision

CHARACTERS_PER_TOKEN = 16  # the most on average, which only runs of white space or punctuation come near
_USUAL_TOKEN_BYTES = 6  # few texts have more
_PIECE_CHARACTERS = 1 << 15


def check_length(characters: int, context_len: int) -> None:
    if characters > context_len * CHARACTERS_PER_TOKEN:
        limit = f"{CHARACTERS_PER_TOKEN} for each of the context's {context_len} tokens"
        raise ContextError(f"the prompt has {characters} characters, and the limit is {limit}")


class PromptTokenizer:
    """The model's tokenizer and chat template. It is safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, chat_template: ChatTemplates | None = None) -> None:
        """`chat_template` is used in place of the checkpoint's own."""
        from transformers import AutoTokenizer  # takes seconds, which modules that only name this class should not pay

        try:
            self._hf_tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self.backend: Tokenizer = self._hf_tokenizer.backend_tokenizer
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise SetupError(f"cannot load the tokenizer in {checkpoint.folder}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        with_special, bare = self._encode("a", True), self._encode("a", False)
        self._adds_bos = with_special[:1] == [self._hf_tokenizer.bos_token_id] != bare[:1]
        if chat_template is not None:
            self._hf_tokenizer.chat_template = chat_template
        own_eos = self._hf_tokenizer.eos_token_id
        self.eos_ids = checkpoint.eos_token_ids | (set() if own_eos is None else {own_eos})
        added = self.backend.get_added_tokens_decoder()
        stops = [added[id_].content for id_ in self.eos_ids if id_ in added]
        if has_vision(checkpoint.config):
            self.template: ChatTemplate = VisionTemplate(self._hf_tokenizer, stops, checkpoint.config)
        else:
            self.template = ChatTemplate(self._hf_tokenizer, stops)
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        markers = "\0".join(self.template.format.markers())
        self.marker_ids: dict[str, int] = {
            token.content: id_
            for id_, token in added.items()
            if token.content in markers and (token.special or token.content[0] + token.content[-1] == "<>")
        }
        """The tokens in the model's markers that llguidance does not take for text."""
        self._hidden_markers = lru_cache(self._find_hidden_markers)

    def encode_chat(self, chat: Chat, context_len: int) -> tuple[list[int], Markup]:
        text, markup = self.template.render(chat)
        hidden = self._special if markup.response_template else self._hidden_markers(markup.format)
        tokens = self.encode(text, context_len, add_special_tokens=False)  # a template writes its own
        if chat.thinking_budget and markup.format.thinking:
            end = tuple(self._encode(markup.format.thinking.close.rstrip(), add_special_tokens=False))
            markup = replace(markup, thinking_budget=chat.thinking_budget, thinking_end=end)
        return tokens, replace(markup, hidden_markers=hidden)

    def _find_hidden_markers(self, form: AnswerFormat) -> dict[int, str]:
        markers = "\0".join(form.markers())
        return {id_: token for id_, token in self._special.items() if token in markers}

    def encode_text(self, text: str, context_len: int) -> list[int]:
        tokens = self.encode(text, context_len, add_special_tokens=True)
        bos = self._hf_tokenizer.bos_token
        bos_added_twice = bos and text.startswith(bos) and self._adds_bos and tokens[0] == tokens[1]
        return tokens[1:] if bos_added_twice else tokens

    def encode(self, text: str, context_len: int, add_special_tokens: bool) -> list[int]:
        check_length(len(text), context_len)
        if self._is_far_too_long(text, context_len):
            raise ContextError(
                f"the prompt has {len(text)} characters, far more than the context of {context_len} tokens"
            )
        return self._encode(text, add_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        text: str = self.backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def _is_far_too_long(self, text: str, context_len: int) -> bool:
        """Counts a suspect text's tokens a piece at a time, since tokenizing takes hundreds of bytes for each."""
        if len(text.encode()) <= max(context_len * _USUAL_TOKEN_BYTES, _PIECE_CHARACTERS):
            return False
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
        counts = accumulate(len(self._encode(piece, add_special_tokens=False)) for piece in pieces)
        return any(count > 2 * context_len for count in counts)  # a cut through a word adds tokens

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens
