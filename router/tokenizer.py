"""Text to token ids. Only the router does this, once for each request."""

from typing import Any

from tokenizers import Tokenizer

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from router.chat_template import ChatTemplate
from router.markup import MARKERS
from router.refusals import ContextError


class PromptTokenizer:
    """Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer  # takes seconds, which modules that only name this class should not pay

        try:
            self._templates: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self.backend: Tokenizer = self._templates.backend_tokenizer
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise SetupError(f"cannot load the tokenizer in {checkpoint.folder}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._longest_token = max(len(token) for token in self.backend.get_vocab())
        self.template = ChatTemplate(self._templates)
        added = {
            id_: token for id_, token in self.backend.get_added_tokens_decoder().items() if token.content in MARKERS
        }
        self.marker_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.special_marker_ids: dict[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self.eos_ids = frozenset(
            token
            for given in (
                checkpoint.generation_config.get("eos_token_id"),
                checkpoint.text_config.get("eos_token_id"),
                self._templates.eos_token_id,
            )
            for token in (given if isinstance(given, list) else [given])
            if token is not None
        )

    def encode_text(self, text: str, context: int) -> list[int]:
        tokens = self.encode(text, context, add_special_tokens=True)
        bos = self._templates.bos_token
        bos_added_twice = bos and text.startswith(bos) and tokens != self.encode(text, context, False)
        return tokens[1:] if bos_added_twice and tokens[0] == tokens[1] else tokens

    def encode(self, text: str, context: int, add_special_tokens: bool) -> list[int]:
        if len(text) > context * self._longest_token:  # refused without the cost of tokenizing it
            raise ContextError(f"the prompt has {len(text)} characters, far more than the context of {context} tokens")
        # The batch call is the one that lets go of the GIL.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def decode(self, tokens: list[int]) -> str:
        text: str = self.backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text
