"""The example that answers questions about a folder, on one cluster with two real models."""

import os
import subprocess
import sys

import pytest

from tests.support.checkout import ROOT
from tests.support.models import REAL_MODEL, downloaded
from tests.support.served import Served

DOCUMENTS = {
    "harbour.md": "# The harbour\n\nThe ferry to the island leaves from pier seven.\n\nTickets are sold on board.",
    "kitchen/bread.txt": "\ufeffThe bread is baked for forty minutes.\r\n\r\nLet it cool before you cut it.\r\n",
    "garden.md": "Tomatoes need water every morning.\n\nThe roses are pruned in February.",
}


@pytest.mark.slow
def test_questions_are_answered_from_the_right_documents(tmp_path):
    for name, text in DOCUMENTS.items():
        (file := tmp_path / "documents" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, newline="")
    (tmp_path / "documents/notepad.txt").write_text("The ferry leaves from pier two.", "utf-16")
    (tmp_path / "documents/.draft.md").write_text("The ferry leaves from pier nine.")
    settings = (ROOT / "examples/documents.yaml").read_text()
    settings = settings.replace(
        "HuggingFaceTB/SmolLM2-360M-Instruct", str(downloaded(REAL_MODEL))
    )  # a smaller download
    (tmp_path / "documents.yaml").write_text(settings)
    questions = "Which pier does the ferry leave from?", "For how long is the bread baked?"

    with Served("", config=tmp_path / "documents.yaml", dtype="auto") as served:
        command = [sys.executable, ROOT / "examples/documents.py", ".", *questions]
        environment = os.environ | {"KVBATON_ADDRESS": served.address}
        run = subprocess.run(
            command, cwd=tmp_path / "documents", env=environment, text=True, timeout=300, capture_output=True
        )

    assert run.returncode == 0 and "notepad.txt is left out" in run.stderr, run.stderr
    assert "draft" not in run.stdout
    _, ferry, bread = run.stdout.replace(questions[1], questions[0]).lower().split(questions[0].lower())
    assert "seven" in ferry and "[from harbour.md" in ferry
    assert "forty minutes" in bread and "[from kitchen/bread.txt" in bread
