"""Checkpoints for tests: tiny random ones, and the real SmolLM2. `transformers` gives the reference answers."""

from functools import cache
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The tiny tokenizer has one token for each byte, numbered by its value, and then these.
BOS, EOS = 256, 257
VOCAB_SIZE = 258
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def save_tiny_model(folder, family="Llama", dtype=torch.bfloat16, seed=0, **config):
    """Weights are large enough that the output depends on the whole context, so that wrong KV shows."""
    torch.manual_seed(seed)
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**TINY | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=1.0 if "norm" in name else 0.0, std=0.2)
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    printable = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


class Reference:
    """The model as `transformers` runs it, in float32."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].numpy()

    def logprobs(self, prompt):
        """A row over the vocabulary for each of the prompt's tokens but the first."""
        return torch.from_numpy(self.logits(prompt)[:-1]).log_softmax(-1).numpy()

    @torch.no_grad()
    def greedy(self, prompt, count):
        """Exactly `count` tokens, whether or not end-of-text is among them."""
        tokens, inputs, cache = [], prompt, None
        for _ in range(count):
            output = self.model(torch.tensor([inputs]), past_key_values=cache, use_cache=True)
            tokens.append(int(output.logits[0, -1].argmax()))
            inputs, cache = tokens[-1:], output.past_key_values
        return tokens


@cache
def downloaded(name=REAL_MODEL):
    """Returns a real model's folder in the hub's cache, where `kvbaton serve` then finds it by name.

    All files are of the commit that config.json comes from, since a mirror may list a newer one than it holds.
    """
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return Path(snapshot_download(name, revision=commit, allow_patterns=["*.json", "model.safetensors", "*.txt"]))
