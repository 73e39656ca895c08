"""Where a benchmark may write its results."""

import pytest

from benchmarks.checkout import RESULTS
from benchmarks.options import choose_output


def test_only_a_usual_run_gets_the_usual_path(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert choose_output(None, "a.json", smoke=False) == RESULTS / "a.json"
    assert choose_output(None, "a.json", smoke=True).is_relative_to(tmp_path)
    assert choose_output(RESULTS / "b.json", "a.json", smoke=False, model="another") == RESULTS / "b.json"
    with pytest.raises(SystemExit, match="name another path for the results of another"):
        choose_output(None, "a.json", smoke=False, model="another")


def test_a_smoke_run_replaces_nothing_and_stays_out_of_the_results(tmp_path):
    (earlier := tmp_path / "earlier.json").touch()
    for path in (earlier, RESULTS / "new.json", RESULTS.parent / "engine" / ".." / "results" / "new.json"):
        with pytest.raises(SystemExit, match="only to a new path outside"):
            choose_output(path, "a.json", smoke=True)
    assert choose_output(tmp_path / "new.json", "a.json", smoke=True) == tmp_path / "new.json"
