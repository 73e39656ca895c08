"""lm-evaluation-harness scores a split cluster as it scores the same model in transformers."""

import json
import os
import subprocess

import pytest

from tests.support.models import REAL_MODEL, downloaded

pytestmark = pytest.mark.clients

# Written by a language model. The right answer is the first, and `write_task` moves it.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Madrid"],
    "Which gas do plants take in to make sugar?": ["carbon dioxide", "helium", "nitrogen"],
    "How many legs does a spider have?": ["eight", "six", "ten"],
    "What is 17 times 6?": ["102", "96", "112"],
    "Which drink is a café crème made from?": ["coffee", "thé vert", "orange juice"],
    "How is Tokyo written in Japanese?": ["東京", "大阪", "京都"],
    "Which planet is closest to the Sun?": ["Mercury", "Earth", "the planet Neptune"],
    "Ann is older than Bo, and Bo is older than Cy. Who is youngest?": ["Cy", "Ann", "Bo"],
}
# The harness's command line, once for each list of arguments, since importing it takes longer than the task.
RUN = """
import json, sys
from lm_eval.__main__ import cli_evaluate
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["lm_eval", *arguments]
    cli_evaluate()
"""


def write_task(folder):
    with (folder / "questions.jsonl").open("w") as lines:
        for number, (question, (right, *choices)) in enumerate(QUESTIONS.items()):
            choices.insert(number % 3, right)
            print(json.dumps({"question": question, "choices": choices, "answer": number % 3}), file=lines)
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder / "data")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": "These questions test general knowledge. Each is followed by a short and correct answer.\n\n",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task))


def read_results(folder):
    """The scores, and for each choice its log-likelihood and whether greedy decoding would give it."""
    (results,), (samples,) = folder.rglob("results_*.json"), folder.rglob("samples_*.jsonl")
    choices = [each for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]]
    scores = json.loads(results.read_text())["results"]["quiz"]
    return scores, [float(likelihood) for likelihood, _ in choices], [str(is_greedy) for _, is_greedy in choices]


def test_a_multiple_choice_task_scores_as_with_transformers(clients_python, base_url, tmp_path):
    write_task(tmp_path)
    weights = downloaded()
    backends = {
        "hf": f"pretrained={weights},dtype=float32",
        "local-completions": f"model={REAL_MODEL},tokenizer={weights},base_url={base_url}/v1/completions",
    }
    common = ["--tasks", str(tmp_path / "quiz.yaml"), "--batch_size", "8", "--device", "cpu", "--log_samples"]
    runs = [
        ["--model", name, "--model_args", arguments, "--output_path", str(tmp_path / name), *common]
        for name, arguments in backends.items()
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path), "no_proxy": "*"}
    command = [clients_python, "-c", RUN, json.dumps(runs)]
    done = subprocess.run(command, env=os.environ | offline, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    (scores, likelihoods, greedy), ours = (read_results(tmp_path / name) for name in backends)
    assert ours == (scores, pytest.approx(likelihoods, abs=1e-3), greedy)
    assert (len(likelihoods), set(greedy)) == (3 * len(QUESTIONS), {"True", "False"})
