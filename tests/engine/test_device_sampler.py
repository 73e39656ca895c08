"""The GPU's sampler against the host's. With no GPU it runs on CPU tensors. tests/cuda has its noise."""

import random

import numpy as np
import pytest
import torch

from kvbaton_core.engine.builtin.cuda import sampler as device_sampler
from kvbaton_core.engine.builtin.cuda.sampler import DeviceSampler
from kvbaton_core.engine.builtin.picks import Pick
from kvbaton_core.engine.builtin.sampler import sample
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import Job, Sampling
from tests.engine.test_speculation import KINDS, answers, speculating
from tests.support.engines import assert_scored, make_engine, new_job, prompt_of, run_to_the_end
from tests.support.gpus import DEVICE
from tests.support.models import VOCAB_SIZE, Reference
from tests.support.replayed_cuda import Recording, numpy_noise

SIZE = 101
SETTINGS = {
    "temperature": [1e-6, 1e-4, 0.6, 1.0, 2.0],
    "top_k": [1, 7, SIZE, 10**9],
    "top_p": [1e-9, 0.5, 0.95],
    "min_p": [0.1, 1.0],
    "seed": [-1, 5, 2**64 - 1],
    "presence_penalty": [-2.0, 1.5],
    "frequency_penalty": [-0.5, 2.0],
    "repetition_penalty": [0.5, 3.0],
    "logit_bias": [{0: 100.0}, dict.fromkeys(range(0, SIZE, 2), -3.0)],
    "stop_token_ids": [frozenset(range(60))],
    "min_tokens": [1, 20],
    "logprobs": [0, 3, 2 * SIZE],
}


def new_sampler(size=SIZE, device=DEVICE):
    return DeviceSampler(lambda keys: numpy_noise(keys, size).to(device))


def random_picks(count, seed=0):
    rng, picks = random.Random(seed), []
    for row in range(count):
        settings = {name: rng.choice(values) for name, values in SETTINGS.items() if rng.random() < 0.5}
        if rng.random() < 0.2:
            labels = tuple(rng.sample(range(SIZE), rng.randint(1, 4)))
            settings |= {"label_ids": labels, "logprobs": len(labels)}
        job = Job(f"{seed} {row}", rng.choices(range(SIZE), k=30), Sampling(99, **settings))
        picks.append(Pick(Sequence.of(job, rng.randrange(3), rng.choices(range(SIZE), k=rng.choice([0, 1, 40]))), row))
    return picks


def random_logits(rows):
    return 2 * torch.randn(rows, SIZE, generator=torch.Generator().manual_seed(0))


def assert_same(found, wanted):
    assert found.token_id == wanted.token_id
    assert list(found.top_logprobs) == list(wanted.top_logprobs)
    assert found.logprob == pytest.approx(wanted.logprob, abs=1e-5)
    assert found.top_logprobs == pytest.approx(wanted.top_logprobs, abs=1e-5)


def test_every_mix_of_settings_draws_what_the_host_draws():
    picks, logits = random_picks(600), random_logits(600)
    for pick, found in zip(picks, new_sampler().sample(logits.to(DEVICE), picks), strict=True):
        assert_same(found, sample(logits[pick.row].numpy(), pick.sequence))


def test_ties_are_kept_or_cut_as_on_the_host():
    picks, logits = random_picks(200, seed=1), random_logits(200).round()
    found = new_sampler().sample(logits.to(DEVICE, torch.bfloat16), picks)
    assert [each.token_id for each in found] == [sample(logits[p.row].numpy(), p.sequence).token_id for p in picks]


def test_a_draw_does_not_depend_on_its_batch_and_leaves_the_logits_alone():
    picks, logits = random_picks(60), random_logits(60).to(DEVICE)
    for pick, together in zip(picks, new_sampler().sample(logits, picks), strict=True):
        assert_same(together, *new_sampler().sample(logits, [pick]))
    assert torch.equal(logits.cpu(), random_logits(60))


def test_the_operations_do_not_grow_with_the_batch_and_only_results_come_back(monkeypatch):
    """A tensor on the meta device has no values, so any other way to the host raises."""
    fetched, counts = [], []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: fetched.append(t.numel()) or np.zeros(t.shape, int).tolist())
    for rows in (60, 120):
        picks, sampler = random_picks(rows), DeviceSampler(lambda keys: torch.ones(len(keys), 50_000, device="meta"))
        with Recording() as recording:
            sampler.sample(torch.ones(rows, 50_000, device="meta"), picks)
        counts.append(len(recording.operations))
    assert counts[0] == counts[1]
    assert len(fetched) == 2 * 3 and max(fetched) <= 120 * (1 + 4 + 2 * SIZE)


class OnDevice:
    def __init__(self, model):
        self._model = model

    def forward(self, spans):
        return torch.from_numpy(self._model.forward(spans)).to(DEVICE)


def with_device_sampler(engine):
    engine.model, engine.sampler = OnDevice(engine.model), new_sampler(VOCAB_SIZE)
    return engine


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_with_drafts_and_choices_gives_the_hosts_answers(tiny_model, kind, monkeypatch):
    monkeypatch.setattr(device_sampler, "SAMPLED_ROWS", 3)
    jobs = [new_job(prompt_of(length, kind), {0: [], 1: []}, max_tokens=40, **KINDS[kind]) for length in (5, 32)]
    if kind == "grammar":  # two would join the batch whenever each was compiled, and drafts depend on the batch
        jobs = [new_job(jobs[1].prompt, {choice: [] for choice in range(4)}, max_tokens=40, **KINDS[kind])]
    found, drafted, accepted = answers(with_device_sampler(speculating(tiny_model)), jobs)
    wanted, *counts = answers(speculating(tiny_model), jobs)

    assert 0 < accepted < drafted and counts == [drafted, accepted]
    assert found.keys() == wanted.keys()
    for place, token in found.items():
        assert_same(token, wanted[place])


def test_a_prompt_is_scored_on_the_device(tiny_model):
    engine = with_device_sampler(make_engine(tiny_model, step_tokens=20))
    engine.add(job := new_job(prompt_of(41, "scored"), max_tokens=2, prompt_logprobs=2))
    assert_scored(run_to_the_end(engine), job, Reference(tiny_model))
