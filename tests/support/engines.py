"""One engine on its own, and prompts to give it."""

import asyncio
import random
import secrets
from itertools import takewhile

import numpy as np

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.factory import load_engine
from kvbaton_core.engine.options import BuiltinOptions, VllmOptions
from kvbaton_core.jobs import Job, PromptLogprobs, Sampling, Token
from tests.support.models import EOS, VOCAB_SIZE

B = 16  # the built-in engine's usual block size
GREEDY = {"temperature": 0, "ignore_eos": True}

# For tests that run on either engine. vLLM's CPU back end takes no smaller block.
BLOCK, PAGES, STEP_TOKENS = 32, 48, 40
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # of the tiny model: keys and values, layers, KV heads, head size, float32


def prompt_of(length, seed):
    """Token ids that share no block with those of another seed."""
    return random.Random(f"{seed}").choices(range(256), k=length)


def make_engine(folder, **options):
    return load_engine(Checkpoint.open(folder), BuiltinOptions(**{"page_count": 256, "kernels": True} | options))


def make_small_engine(name, folder):
    if name == "builtin":
        return make_engine(folder, page_count=PAGES, block_size=BLOCK, step_tokens=STEP_TOKENS)
    arguments = {"block_size": BLOCK, "max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": STEP_TOKENS}
    arguments |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": (PAGES + 1) * BLOCK * TOKEN_BYTES}
    return load_engine(Checkpoint.open(folder), VllmOptions(arguments))


def new_job(prompt, choices=None, root=None, **sampling):
    """Unless it is given a root, it shares no cache with any other job."""
    return Job(secrets.token_hex(4), prompt, Sampling(**sampling), root or secrets.token_bytes(16), choices or {0: []})


def run_to_the_end(engine):
    events = []
    while engine.step(events.extend):
        pass
    return events


def read_kv(engine, job, start, end):
    """A copy of a range of a prefill job's KV."""
    span = engine.page_table(job.id).span(start, end, engine.kv_format.block_size)
    return np.concatenate(asyncio.run(engine.kv_memory.read(span)))


def write_kv(engine, job, start, end, data):
    span = engine.page_table(job.id).span(start, end, engine.kv_format.block_size)
    buffers = engine.kv_memory.buffers_for(span, len(data))
    for buffer, piece in zip(
        buffers, np.split(data, np.cumsum([len(each) for each in buffers[:-1]], dtype=int)), strict=True
    ):
        buffer[:] = piece
    asyncio.run(engine.kv_memory.write(span, buffers))
    engine.commit(job.id, end)


def tokens_in(events, job, choice=0):
    return [e.token_id for e in events if isinstance(e, Token) and (e.job_id, e.choice) == (job.id, choice)]


def assert_scored(events, job, reference):
    """Each prompt token but the first is reported once, in order and before any token, as transformers scores it."""
    own = [event for event in events if event.job_id == job.id and isinstance(event, PromptLogprobs | Token)]
    scored = list(takewhile(lambda event: isinstance(event, PromptLogprobs), own))
    assert {type(event) for event in own[len(scored) :]} == {Token}
    assert [position for rows in scored for position in range(rows.start, rows.end)] == [*range(1, len(job.prompt))]

    expected, width = reference.logprobs(job.prompt), 1 + job.sampling.prompt_logprobs
    ids = np.array([each for rows in scored for each in rows.token_ids], int).reshape(-1, width)
    values = np.array([each for rows in scored for each in rows.logprobs]).reshape(-1, width)
    assert ids[:, 0].tolist() == job.prompt[1:]
    np.testing.assert_allclose(values, np.take_along_axis(expected, ids, axis=1), atol=1e-3)
    np.testing.assert_allclose(values[:, 1:], -np.sort(-expected)[:, : width - 1], atol=1e-3)


def run_alone(engine, prompt, n=1, **sampling):
    """Each choice's tokens from an engine that runs nothing else, with no hand-off, cache hit or fork."""
    choices = []
    for choice in range(n):
        engine.add(job := new_job(prompt, {choice: []}, **sampling))
        choices.append(tokens_in(run_to_the_end(engine), job, choice))
    return choices


class ScriptedModel:
    """Answers a prompt of a known length with the given bytes, then with end-of-text."""

    def __init__(self, prompt_length, script):
        self._tokens = dict(enumerate(script, prompt_length))

    def forward(self, spans):
        ends = [(span.start + len(span.tokens) + 1, span.logit_rows) for span in spans]
        tokens = [self._tokens.get(position, EOS) for end, rows in ends for position in range(end - rows, end)]
        return 50 * np.eye(VOCAB_SIZE, dtype=np.float32)[tokens]
