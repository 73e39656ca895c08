"""Fitting, measuring and loading a calibration."""

import json
from dataclasses import replace

import numpy as np
import pytest

from kvbaton import KvbatonError
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.launch.preflight import prepare_release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.deciding.fit import MOST_TEMPERATURE, fit
from kvbaton.deciding.labels import hold_out
from kvbaton.deciding.quality import measure
from kvbaton_core.decisions.calibration import Calibration, read_calibrations, softmax
from kvbaton_core.decisions.question import parse_question
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from router.decisions.decider import Decider
from tests.support.decisions import SPAM, TEAM
from tests.support.models import save_tiny_model

CALIBRATION = Calibration("team", "tiny", "unknown", parse_question(TEAM), "state_first", 2, 2.0, (1.0, 0.0, -1.0))


def save(folder, calibration=CALIBRATION, **changes):
    path = folder / f"{calibration.id}.calibration.json"
    path.write_text(json.dumps(json.loads(calibration.as_text()) | changes))
    return str(path)


def test_the_fit_finds_the_temperature_and_bias_that_made_the_labels():
    random = np.random.default_rng(0)
    scores, bias = random.normal([6, 0, -6], 4, (6000, 3)), np.array([-2.0, 0.5, 1.5])
    labels = (scores / 3 + bias + random.gumbel(size=scores.shape)).argmax(axis=1)
    temperature, found = fit(softmax(scores), labels)
    assert (temperature, found) == (pytest.approx(3, rel=0.05), pytest.approx(bias, abs=0.15))


@pytest.mark.parametrize("wrong_way", [False, True])
def test_the_fit_stays_finite_for_a_model_that_is_always_sure_and_an_option_with_no_rows(wrong_way):
    labels = np.arange(40) % 2
    temperature, bias = fit(np.eye(3)[1 - labels if wrong_way else labels], labels)
    assert (temperature == MOST_TEMPERATURE, temperature > 0, np.isfinite(bias).all()) == (wrong_way, True, True)


def test_the_measures_equal_a_case_worked_by_hand():
    probabilities, labels = np.array([[0.95, 0.05], [0.95, 0.05], [0.25, 0.75], [1, 0]]), np.array([0, 1, 1, 0])
    quality = measure(probabilities, labels, yes_or_no=True)
    assert (quality.accuracy, quality.brier) == (0.75, pytest.approx((0.005 + 1.805 + 0.125) / 4))
    assert quality.calibration_error == pytest.approx((0.25 + (2.9 - 2)) / 4)
    assert [each.claimed for each in measure(probabilities, labels, False).bins] == pytest.approx([0.75, 2.9 / 3])


def test_held_out_rows_come_from_all_over_a_sorted_file_and_share_no_text_with_the_rest():
    states = [number // 2 for number in range(400)]
    held = hold_out(states, 0.25, seed=0)
    assert (sum(held), held[::2]) == (100, held[1::2])
    assert 30 < sum(held[:200]) < 70


async def test_a_calibration_applies_to_its_own_question_and_model_only(start_cluster, tmp_path):
    plain = await start_cluster("prefill")
    raw = await plain.client.decide("x", {"team": TEAM}, layout="state_first", rotations=2)
    calibration = replace(CALIBRATION, model_fingerprint=raw.model_fingerprint)
    client = (await start_cluster("prefill", calibrations=[save(tmp_path, calibration)])).client

    answers = (await client.decide("x", {"renamed": TEAM, "spam": SPAM})).answers
    expected = np.sqrt(list(raw.answers["team"].probabilities.values())) * np.exp([1, 0, -1])
    assert list(answers["renamed"].probabilities.values()) == pytest.approx(expected / expected.sum(), abs=1e-4)
    assert [answer.calibrated for answer in answers.values()] == [True, False]
    edited = {"team": TEAM | {"instructions": "Which?"}}
    assert not (await client.decide("x", edited, calibrated=False)).answers["team"].calibrated
    with pytest.raises(KvbatonError, match="made for another question"):
        await client.decide("x", edited)
    with pytest.raises(KvbatonError, match="made with layout state_first and rotations 2"):
        await client.decide("x", {"team": TEAM}, rotations=1)
    same_name = await start_cluster(model=save_tiny_model(tmp_path / "other", seed=1))
    with pytest.raises(SetupError, match="was made for tiny with other weights"):
        Decider(same_name.dispatcher, [calibration])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, r"not a calibration of version 1 \(its version is 2\)"),
        ({"temperature": 0}, "temperature should be greater"),
        ({"bias": [0.0]}, "1 biases for 3 options"),
        ({"question": {}}, "type should be"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        read_calibrations([save(tmp_path, **changes)])


def test_a_folder_must_have_one_calibration_for_each_question(tmp_path):
    with pytest.raises(SetupError, match="holds no"):
        read_calibrations([str(tmp_path)])
    assert read_calibrations([save(tmp_path), str(tmp_path)]) == (CALIBRATION,)
    save(tmp_path, replace(CALIBRATION, id="twin"))
    with pytest.raises(SetupError, match="the same question"):
        read_calibrations([str(tmp_path)])


def test_a_release_carries_its_calibrations_and_a_new_one_replaces_routers_only(tiny_model, tmp_path):
    def release(*calibrations):
        settings = Settings(model=str(tiny_model), cluster="one", calibrations=list(calibrations))
        return prepare_release(
            settings, Credentials("secret", {}, None, None), [Machine(cores=1, free_memory=0)], print
        )

    releases = release(), release(save(tmp_path)), release(save(tmp_path, temperature=3.0))
    assert releases[1].calibrations == (CALIBRATION,)
    assert [len({each.version(kind) for each in releases}) for kind in ("router", "prefill")] == [3, 1]
