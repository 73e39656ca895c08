"""One engine on its own, and prompts to give it."""

import random
from collections import defaultdict

import numpy as np

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.load import load_engine
from kvbaton_core.engine.options import EngineOptions
from kvbaton_core.jobs import Job, Sampling, Token
from tests.support.models import EOS, VOCAB_SIZE

B = 16  # the block size
GREEDY = {"temperature": 0, "ignore_eos": True}


def prompt_of(length, seed):
    """Token ids that share no block with those of another seed."""
    return random.Random(f"{seed}").choices(range(256), k=length)


def make_engine(folder, **options):
    return load_engine(Checkpoint.open(folder), EngineOptions(**{"page_count": 256, "kernels": True} | options))


def run_to_the_end(engine):
    """The tokens of each (job id, choice)."""
    events, tokens = [], defaultdict(list)
    while engine.step(events.extend):
        pass
    for event in events:
        if isinstance(event, Token):
            tokens[event.job_id, event.choice].append(event.token_id)
    return tokens


def run_alone(folder, prompt, n=1, **sampling):
    """Each choice's tokens from a fresh engine that runs nothing else, with no hand-off, cache hit or fork."""
    choices = []
    for choice in range(n):
        engine = make_engine(folder, step_tokens=len(prompt))
        engine.add(Job("alone", prompt, Sampling(**sampling), choices={choice: []}))
        choices.append(run_to_the_end(engine)["alone", choice])
    return choices


class ScriptedModel:
    """Answers a prompt of a known length with the given bytes, then with end-of-text."""

    def __init__(self, prompt_length, script):
        self._tokens = dict(enumerate(script, prompt_length))

    def forward(self, spans):
        tokens = [self._tokens.get(span.start + len(span.tokens), EOS) for span in spans if span.wants_logits]
        return 50 * np.eye(VOCAB_SIZE, dtype=np.float32)[tokens]
