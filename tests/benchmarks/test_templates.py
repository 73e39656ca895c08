"""The check of chat templates, whole: it measures no time, so its target can be a test."""

import re

import pytest

from tests.benchmarks.running import run_benchmark, table_rows
from tests.support.chat_models import REAL_TEMPLATES, real_template

pytestmark = pytest.mark.bench


def test_no_real_template_is_read_wrongly_and_nine_in_ten_round_trip():
    assert real_template("qwen3")
    last = run_benchmark("templates", REAL_TEMPLATES).splitlines()[-1]
    good, refused = map(int, re.fullmatch(r"(\d+) round trip, (\d+) refused, 0 wrong", last).groups())
    assert good + refused == len(list(REAL_TEMPLATES.glob("*.jinja"))) and good >= 9 * refused


def test_a_file_that_is_no_template_is_refused_and_one_saved_on_windows_is_not(tmp_path):
    (tmp_path / "windows.jinja").write_text(real_template("qwen3_coder"), "utf-8-sig", newline="\r\n")
    for name, content in {"broken": b"{% if %}", "empty": b"", "binary": bytes(range(256))}.items():
        (tmp_path / f"{name}.jinja").write_bytes(content)
    output = run_benchmark("templates", tmp_path)
    assert [row[0] for row in table_rows(output) if row[3] == "round trip"] == ["windows"]
    assert output.endswith("1 round trip, 3 refused, 0 wrong\n")
