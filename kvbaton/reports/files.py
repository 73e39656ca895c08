"""Writes a report as JSON, as CSV, and as a page that needs no other file."""

import base64
import csv
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from kvbaton.reports.report import Plot, Report
from kvbaton_core.errors import SetupError

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>kvbaton {{ report.command }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; line-height: 1.3 }
h2 { font-size: 1.1rem; margin-top: 2rem }
.basis { border-left: 4px solid #0072b2; background: #eef5fa; padding: .4rem .8rem }
.warning { border-left: 4px solid #d55e00; background: #fdf1e8; padding: .4rem .8rem }
.method, summary { color: #555; font-size: .9rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem }
dt { font-weight: 600 }
dd { margin: 0 }
img { width: 100%; max-width: 58rem; margin-top: 1.2rem }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; min-width: 50% }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #ddd; text-align: left; white-space: pre-line;
  overflow-wrap: normal }
th { vertical-align: bottom }
.number { text-align: right }
footer { color: #666; margin-top: 2rem }
</style>
{% macro figures(plots) %}{% for plot in plots -%}
<img alt="{{ plot.title }}" src="data:image/svg+xml;base64,{{ image(plot) }}">
{% endfor %}{% endmacro -%}
{% macro grid(columns, rows) %}<div class="table"><table>
<tr>{% for column in columns %}<th{% if column.format %} class="number"{% endif %}>{{ column.title }}</th>{% endfor %}
{% for row in rows %}<tr>{% for column in columns -%}
<td{% if column.format %} class="number"{% endif %}>{{ column.show(row) }}</td>{% endfor %}
{% endfor %}</table></div>{% endmacro -%}
{% macro folded(table) %}{% set shown = table.rows[:table.most_shown] %}{% set rest = table.rows[shown|length:] -%}
{% if shown %}{{ grid(table.filled_columns, shown) }}{% endif %}
{% if rest %}<details><summary>{{ "%d more" % rest|length if shown else "As a table" }}</summary>
{{ grid(table.filled_columns, rest) }}</details>{% endif %}{% endmacro -%}
<h1>{{ report.verdict[0] }}</h1>
{% for line in report.verdict[1:] %}<p>{{ line }}</p>
{% endfor %}{% for line in report.warnings or () %}<p class="warning">{{ line }}</p>
{% endfor %}{% if report.facts %}<dl>{% for name, text in report.facts.items() %}<dt>{{ name }}</dt><dd>{{ text }}</dd>
{% endfor %}</dl>
{% endif %}<p class="basis">{{ report.basis }}</p>
{{ figures(report.plots) }}
{% for table in report.tables %}<h2>{{ table.title }}</h2>
{{ folded(table) }}
{% endfor %}{% for section in report.sections %}<h2>{{ section.title }}</h2>
{% if section.answer %}<p>{{ section.answer }}</p>
{% endif %}{{ figures(section.plots) }}{% if section.table %}{{ folded(section.table) }}{% endif %}
{% if section.method %}<p class="method">{{ section.method }}</p>
{% endif %}{% endfor %}<h2>Assumptions and notes</h2>
<ul>{% for note in report.notes %}<li>{{ note }}</li>{% endfor %}</ul>
<footer>kvbaton {{ report.command }}, version {{ report.document.kvbaton }}</footer>
</html>
"""


def prepare_folder(folder: Path) -> None:
    """Creates the folder and checks that it can be written. Call it first, so that no work is lost to a bad folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"cannot write in {folder}: {error.strerror}; choose another with --out") from None


def write_report(report: Report, folder: Path) -> list[Path]:
    texts = {"json": as_json(report) + "\n", "csv": _as_csv(report), "html": _as_html(report)}
    return [write_text(folder / f"{report.command}.{kind}", text) for kind, text in texts.items()]


def write_text(path: Path, text: str) -> Path:
    """Writes the file atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(text.encode(errors="replace"))
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    return path


def as_json(report: Report) -> str:
    return json.dumps(report.document, indent=2, allow_nan=False)


def _as_csv(report: Report) -> str:
    tables = [table for table in report.tables if table.in_csv]
    rows = [row | {"table": table.title} if tables[1:] else row for table in tables for row in table.rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):  # a spreadsheet would run it
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value


def _as_html(report: Report) -> str:
    import jinja2  # these take a second to import, which `--json` alone is spared

    from kvbaton.reports.plots import draw

    def image(plot: Plot) -> str:
        return base64.b64encode(draw(plot)).decode()

    return str(jinja2.Template(_PAGE, autoescape=True).render(report=report, image=image))
