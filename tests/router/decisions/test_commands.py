"""`kvbaton decide` and `kvbaton calibrate`, run as programs, and the files that they read."""

import asyncio
import csv
import gzip
import io
import json

import polars as pl
import pytest

from kvbaton.deciding.labels import hold_out, read_labels
from kvbaton.deciding.rows import read_rows
from kvbaton_core.decisions.question import parse_question
from kvbaton_core.errors import SetupError
from tests.support.decisions import SPAM, TEAM, URGENCY
from tests.support.programs import run_kvbaton

TEXTS = ["#1 café, really", 'two\nlines; "quoted"', "text"]
CSV = 'text,label\n"#1 café, really",0\n"two\nlines; ""quoted""",1\ntext,2\n'
OBJECTS = [{"text": text, "label": label} for label, text in enumerate(TEXTS)]


def parquet(objects):
    pl.DataFrame(objects).write_parquet(file := io.BytesIO())
    return file.getvalue()


async def run(cluster, *arguments, **options):
    return await asyncio.to_thread(run_kvbaton, *arguments, "--address", cluster.router.record.grpc, **options)


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        (CSV + ",\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        'Text ;Label;\n#1 café, really;0,0;\n"two\nlines; ""quoted""";Soon;\ntext;2.0;'.encode("cp1252"),
        'text\tlabel\n#1 café, really\t0\n"two\nlines; ""quoted"""\t1\ntext\t2'.encode("utf-16"),
        "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
        json.dumps(OBJECTS, indent=2).encode(),
        gzip.compress(CSV.encode(), mtime=0),
        parquet(OBJECTS),
    ],
    ids=["clean", "windows", "european excel", "unicode text", "json lines", "json array", "gzipped", "parquet"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "rows").write_bytes(content)
    rows = read_rows(path, "text")
    assert [row.cells[rows.column("text", "--column")] for row in rows.rows] == TEXTS
    assert read_labels(rows, rows.column("label", "--label-column"), parse_question(URGENCY)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\n", "has no rows"),
        ("text,label\nx,yes\nwell, no,no\n", "line 3: it has 3 values for 2 columns"),
        ('text,label\n"open,yes\nx,no\n', "line 2: its quotes do not match"),
        ('text,label\n"a\nb",TRUE\nx,maybe\n', "line 4: the label 'maybe' is none of"),
        ("text,labels\nx,no\n", "no column label, so name one with --label-column; did you mean labels"),
        ('{"text": "x", "label": true}\n{"text": oops}\n', "line 2: it is not valid JSON"),
        ('{"text": "x", "label": true}\n{"text": "y"}\n', "line 2: the label None"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, content, message):
    (path := tmp_path / "rows").write_text(content)
    with pytest.raises(SetupError, match=message):
        rows = read_rows(path, "text")
        read_labels(rows, rows.column("label", "--label-column"), parse_question(SPAM))


def test_tabs_with_no_quoting_keep_their_quotes(tmp_path):
    (path := tmp_path / "rows").write_text('text\tlabel\n"So" he said\t1\n"open\t0\n')
    assert [(row.line, row.cells["text"]) for row in read_rows(path, "text").rows] == [
        (2, '"So" he said'),
        (3, '"open'),
    ]


async def test_one_text_gets_its_options_likeliest_first(start_cluster):
    cluster = await start_cluster("prefill")
    options = ["--option", "sales: Prices", "--option", "legal", "--option", "ops"]
    done = await run(cluster, "decide", "-q", "Who?", *options, stdin=b"Hello\r\n")
    answer = (await cluster.client.decide("Hello", {"team": TEAM})).answers["team"]
    assert done.stdout.startswith(f"who: {answer.choice} (not calibrated;"), done.stderr
    assert done.stdout.splitlines()[1].split() == [f"{answer.confidence:.1%}", answer.choice]


async def test_a_files_rows_keep_their_order_and_their_cells_and_a_bad_one_stops_no_other(start_cluster, tmp_path):
    cluster = await start_cluster("prefill", max_requests=12)  # so that some rows are told to try again
    texts = ["=1+1", "", "x" * 3000, *(f"row {number}" for number in range(40))]
    (rows := tmp_path / "rows.csv").write_text("team,text\n" + "".join(f"-1.5,{text}\n" for text in texts))
    (questions := tmp_path / "questions.json").write_text(json.dumps({"team": TEAM, "spam": SPAM}))
    done = await run(cluster, "decide", "--questions", questions, "--file", rows)

    assert (done.returncode, done.stderr[:19]) == (1, "error: 2 of 43 rows"), done.stderr
    written = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["team"], row["text"]) for row in written] == [("-1.5", text) for text in ["'=1+1", *texts[1:]]]
    assert [row["error"][:18] for row in written[:4]] == ["", "the state is empty", "question spam: the", ""]
    last = (await cluster.client.decide(texts[-1], {"team": TEAM, "spam": SPAM})).answers
    assert written[-1]["team_"] == last["team"].choice
    assert float(written[-1]["spam"]) == pytest.approx(last["spam"].noul, abs=1e-4)


async def test_what_calibrate_saves_mends_a_servers_answers(start_cluster, tmp_path):
    cluster = await start_cluster("prefill")
    texts = [f"{number**3} {chr(65 + number % 50)}" for number in range(80)]
    raw = [(await cluster.client.decide(text, {"spam": SPAM})).answers["spam"].noul for text in texts]
    labelled = [{"text": text, "label": share > sorted(raw)[40]} for text, share in zip(texts, raw, strict=True)]
    (rows := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    done = await run(cluster, "calibrate", rows, "-q", "Spam?", "--out", tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["calibrated"]["accuracy"] > 0.85 > report["majority"]["accuracy"]
    assert report["calibrated"]["brier"] < report["raw"]["brier"]
    assert (report["warnings"], "To use it" in done.stderr) == ([], True)
    assert 'alt="Reliability' in (tmp_path / "out" / "calibrate.html").read_text()

    calibrated = await start_cluster("prefill", calibrations=[str(tmp_path / "out")])
    done = await run(calibrated, "decide", "-q", "Spam?", "--file", rows, "--calibrated")
    answered = [json.loads(line) for line in done.stdout.splitlines()]
    assert sum((row["answers"]["spam"]["noul"] > 0.5) == row["label"] for row in answered) > 0.85 * len(texts)


async def test_options_that_become_letters_are_warned_of(start_cluster, tmp_path):
    cluster = await start_cluster("prefill")
    topic = {"type": "choice", "criteria": dict.fromkeys(["card_arrival", "card_linking"])}
    (questions := tmp_path / "questions.json").write_text(json.dumps({"topic": topic, "team": TEAM, "spam": SPAM}))
    done = await run(cluster, "decide", "--questions", questions, "--json", stdin=b"Hello")
    assert [answer.get("lettered") for answer in json.loads(done.stdout)["answers"].values()] == [True, None, None]
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("Warning: The options of topic do not each start with a different token")


async def test_a_calibration_that_does_harm_is_not_recommended(start_cluster, tmp_path):
    cluster = await start_cluster("prefill")
    texts = [f"message {number}" for number in range(40)]
    # The rows that are fitted on say the opposite of those that are held out.
    labels = ["card_arrival" if held else "card_linking" for held in hold_out(texts, 0.5, 0)]
    labels[labels.index("card_linking")] = "card_arrival"
    (rows := tmp_path / "rows.csv").write_text("text,label\n" + "\n".join(map("{},{}".format, texts, labels)))
    options = ["--option", "card_arrival", "--option", "card_linking"]
    done = await run(cluster, "calibrate", rows, "-q", "Topic?", *options, "--out", tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["calibrated"]["brier"] > report["raw"]["brier"]
    letters, worse = report["warnings"]
    assert ("was shown letters" in letters, "makes the Brier score worse" in worse) == (True, True)
    assert [words in done.stderr for words in (letters, worse, "Do not use", "To use it")] == [True, True, True, False]
