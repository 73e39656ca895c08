"""Tiny models whose templates mark tools and thinking as the real families do, and a way to put words in them."""

import numpy as np
from tokenizers import AddedToken

from benchmarks.checkout import ROOT
from tests.support.models import EOS, byte_tokenizer, save_tiny_model
from tests.support.programs import missing

PADDED_VOCAB_SIZE = 288
REAL_TEMPLATES = ROOT / ".templates"
_TURNS = "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}{% endif %}{% for message in messages %}"
_TURNS += "{{ message.role }}: {{ message.content }}{% for call in message.tool_calls %}CALL{% endfor %}{{ eos_token }}"
_TURNS += "{% endfor %}{% if add_generation_prompt %}assistant: ENDING{% endif %}"
_NAME, _ARGUMENTS = '{"name": "{{ call.function.name }}", ', "{{ call.function.arguments | tojson }}}"

QWEN = _TURNS.replace("CALL", f'<tool_call>\n{_NAME}"arguments": {_ARGUMENTS}\n</tool_call>').replace(
    "ENDING", "{% if enable_thinking is false %}<think></think>{% endif %}"
)
LLAMA = _TURNS.replace("CALL", f'{_NAME}"parameters": {_ARGUMENTS}').replace("ENDING", "")
ALWAYS_THINKS = _TURNS.replace("CALL", "<tool_call><function={{ call.function.name }}>").replace("ENDING", "<think>")


def real_template(name):
    if not (REAL_TEMPLATES / "fetched").exists():
        missing("there are no real chat templates; `make .templates/fetched` downloads them")
    return (REAL_TEMPLATES / f"{name}.jinja").read_text()


def chat_tokenizer(template, special=()):
    """One marker of each pair is a special token, as with some real models."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</tool_call>"])
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in ("</think>", "<tool_call>", "<|python_tag|>")])
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in special])
    tokenizer.chat_template = template
    return tokenizer


def save_chat_model(folder, template, special=(), **config):
    save_tiny_model(folder, vocab_size=PADDED_VOCAB_SIZE, **config)
    chat_tokenizer(template, special).save_pretrained(folder)
    return folder


class Reciter:
    """Answers one prompt, of any length, with these tokens wherever a grammar lets it, and then with end-of-text."""

    def __init__(self, tokens, vocab_size):
        self._tokens = tokens
        self._logits = 50 * np.eye(vocab_size, dtype=np.float32)
        self._prompt_length = 0

    def forward(self, spans):
        ends = [span.start + len(span.tokens) for span in spans if span.wants_logits]
        self._prompt_length = self._prompt_length or min(ends, default=0)
        return self._logits[[(self._tokens[end - self._prompt_length :] or [EOS])[0] for end in ends]]
