import numpy as np
import pytest
import torch
import transformers

from kvbaton_core.engine.builtin.sampler import sample
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import Job, Sampling

LOGITS = np.array([2.0, 1.5, 1.0, 0.0, -0.5, -1.0, -3.0, 0.5], np.float32)


def draw(logits=LOGITS, prompt=(6,), generated=(), choice=0, **sampling):
    job = Job("job", list(prompt), Sampling(max_tokens=99, **sampling))
    return sample(np.asarray(logits, np.float32), Sequence.of(job, choice, list(generated)))


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 3},
        {"temperature": 1.0, "top_k": 100},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.85, "min_p": 0.1, "repetition_penalty": 1.7},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_transformers_would_draw_them(sampling):
    prompt = [0, 4]
    warpers = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.get("repetition_penalty", 1.0)),
            transformers.TemperatureLogitsWarper(sampling["temperature"]),
            transformers.TopKLogitsWarper(sampling.get("top_k", len(LOGITS))),
            transformers.TopPLogitsWarper(sampling.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(sampling.get("min_p", 0.0)),
        ]
    )
    wanted = warpers(torch.tensor([prompt]), torch.tensor(LOGITS)[None]).softmax(-1)[0].numpy()
    drawn = np.bincount([draw(prompt=prompt, seed=seed, **sampling).token_id for seed in range(3000)], minlength=8)

    np.testing.assert_allclose(drawn / 3000, wanted, atol=0.03)
    assert not drawn[wanted == 0].any()


def test_the_noise_depends_on_the_seed_the_choice_and_the_position_alone():
    def token(**changes):
        return draw(np.zeros(100_000), **{"temperature": 1.0, "seed": 1, "generated": [5]} | changes).token_id

    assert token() == token(prompt=[1, 2, 3], generated=[9])
    assert len({token(), token(seed=2), token(seed=-1), token(choice=1), token(generated=[5, 5])}) == 5


@pytest.mark.parametrize(
    ("history", "sampling", "token"),
    [
        ({"generated": [0]}, {"presence_penalty": 0.6}, 1),
        ({"prompt": [0]}, {"presence_penalty": 2.0, "frequency_penalty": 2.0}, 0),
        ({"generated": [0, 0]}, {"presence_penalty": 0.3}, 0),
        ({"generated": [0, 0]}, {"frequency_penalty": 0.3}, 1),
        ({"prompt": [0]}, {"repetition_penalty": 1.5}, 1),
        ({}, {"logit_bias": {5: 3.5}}, 5),
        ({"generated": [3]}, {"min_tokens": 2, "stop_token_ids": frozenset({0, 1})}, 2),
        ({"generated": [3, 3]}, {"min_tokens": 2, "stop_token_ids": frozenset({0, 1})}, 0),
        ({}, {"temperature": 50.0, "top_p": 0.0}, 0),
        ({}, {"temperature": 1e-300}, 0),
    ],
)
def test_penalties_bias_and_limits(history, sampling, token):
    assert draw(**history, **sampling).token_id == token


@pytest.mark.parametrize("row", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
@pytest.mark.parametrize("sampling", [{"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 2}])
def test_a_row_that_has_overflowed_still_gives_a_token(row, sampling):
    assert draw(row, temperature=1.0, **sampling).token_id == np.argmax(row)


def test_logprobs_are_the_models_own():
    result, expected = draw(logit_bias={5: 50.0}, logprobs=2), torch.tensor(LOGITS).log_softmax(-1).tolist()
    assert (result.token_id, result.logprob) == (5, pytest.approx(expected[5]))
    assert result.top_logprobs == pytest.approx({0: expected[0], 1: expected[1]})
    assert (draw(logprobs=0).top_logprobs, draw().logprob) == ({}, None)
