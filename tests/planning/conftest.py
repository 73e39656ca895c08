import json
from functools import partial

import pytest
from typer.testing import CliRunner

from kvbaton.cli import app
from kvbaton.planner.trials import Trials


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Runs `kvbaton plan` with very short simulations, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvbaton.planner.goodput._SHORT_RUN", (60, 60))
    monkeypatch.setattr("kvbaton.planner.goodput._LONG_RUN", (100, 100))
    monkeypatch.setattr("kvbaton.planner.goodput._LIFETIMES", 0)
    monkeypatch.setattr("kvbaton.cli.traffic._SAMPLE", 100)
    monkeypatch.setattr("kvbaton.cli.planning.run.Trials", partial(Trials, processes=1))
    return lambda *flags: CliRunner().invoke(app, ["plan", *map(str, flags)], catch_exceptions=False).stdout


@pytest.fixture
def plan_json(plan, tmp_path, monkeypatch):
    """The same, for the JSON. The settings are written in `tmp_path`, and the page is left empty to save a second."""
    monkeypatch.setattr("kvbaton.reports.files._as_html", lambda report: "")
    return lambda *flags: json.loads(plan(*flags, "--json", "--out", tmp_path))
