"""Text to token ids. Only the router does this, once for each request."""

from typing import Any

from tokenizers import Tokenizer

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError, invalid

Message = dict[str, str]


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

    def encode_chat(self, messages: list[Message], context: int) -> list[int]:
        if not self._templates.chat_template:
            raise invalid("this model has no chat template; send a plain prompt to Generate instead")
        try:
            text = self._templates.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and can fail in any way
            raise invalid(f"the model's chat template refused the messages: {error}") from None
        return self._encode(text, context, add_special_tokens=False)  # a template writes its own

    def encode_text(self, text: str, context: int) -> list[int]:
        tokens = self._encode(text, context, add_special_tokens=True)
        bos = self._templates.bos_token
        bos_added_twice = bos and text.startswith(bos) and tokens != self._encode(text, context, False)
        return tokens[1:] if bos_added_twice and tokens[0] == tokens[1] else tokens

    def _encode(self, text: str, context: int, add_special_tokens: bool) -> list[int]:
        if len(text) > context * self._longest_token:  # refused without the cost of tokenizing it
            raise invalid(f"the prompt has {len(text)} characters, far more than the context of {context} tokens")
        # The batch call is the one that lets go of the GIL.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens
