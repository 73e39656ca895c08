import gzip
import io
import json
import subprocess
import sys
from itertools import pairwise

import polars as pl
import pytest

from kvbaton.planner.goodput import Scenario
from kvbaton.planner.trials import Trials
from kvbaton.workloads import tables
from kvbaton.workloads.trace_files import Hints, read_trace
from kvbaton.workloads.workload import Targets, prefix_hit_rate
from kvbaton_core.errors import SetupError

ROWS = [(0, 374, 44), (4.5, 1396, 109), (61, 879, 55)]
AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:46.2500000,374,44
2023-11-16 23:59:50.7500000,1396,109
2023-11-17 00:00:47.2500000,879,55
"""
HEADER, *LINES = AZURE.splitlines()


def timed(header, *times):
    return "\n".join(
        [f"{header};input_tokens;output_tokens", *(f"{t};{r[1]};{r[2]}" for t, r in zip(times, ROWS, strict=True))]
    )


def mooncake(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows)


def parquet(frame):
    frame.write_parquet(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **hints):
        (path := tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, Hints(**hints))

    return read


SAME_TRACE = {
    "azure": AZURE,
    "gzipped": gzip.compress(AZURE.encode(), mtime=0),
    "parquet": parquet(pl.read_csv(AZURE.encode(), try_parse_dates=True)),
    "parquet with numbers": parquet(pl.DataFrame(ROWS, ["Time (s)", "isl", "osl"], orient="row")),
    "azure 2024": timed("TIMESTAMP", *(f"2024-05-10 00:{t}+00:00" for t in ("00:00", "00:04.500000", "01:01"))),
    "stray quotes": 'time_s, note, isl, osl\n0, 5" disk, 374, 44\n# a "remark\n4.5, "a, b", 1396, 109\n61,,879,55,,',
    "windows": AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "title and empty rows": f"sep=,\nCafé traffic,,\n\n{AZURE.lower()},,\n".encode("cp1252"),
    "unsorted and joined": "\n".join([HEADER, LINES[2], HEADER, *LINES[:2]]),
    "thousands": AZURE.replace("1396", '"1,396"').replace(",44", ",44.0"),
    "european": timed("Time (s)", "0,5", "5", "61,5").replace("1396", "1.396"),
    "day first": timed("date", "16.11.2023 23:59:46,25", "16.11.2023 23:59:50,75", "17.11.2023 00:00:47,25"),
    "month first": timed("time", "11/16/23 11:59:46 PM", "11/16/23 11:59:50.5 PM", "Nov 17, 2023 12:00:47 AM"),
    "zones": timed("time", "2024-01-01T00:00:00Z", "2024-01-01T01:00:04.5+01:00", "2024-01-01T00:01:01Z"),
    "unix milliseconds": timed("timestamp", 1_700_000_000_000, 1_700_000_004_500, 1_700_000_061_000),
    "named unit": timed("arrival_ms", 10, 4510, 61_010),
    "mooncake": mooncake((0, 374, 44, [1]), (4500, 1396, 109, [2, 3, 4]), (61_000, 879, 55, [5, 6])),
    "json array": json.dumps([{"time_s": t, "prompt_len": i, "OSL": o} for t, i, o in ROWS], indent=2),
    "bailian": "\n".join(
        json.dumps({"chat_id": i, "timestamp": t, "input_length": i, "output_length": o, "hash_ids": [i] * (i // 16)})
        for t, i, o in ROWS
    ),
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n1,GPT-4,0,0,0,API log\n"
    + "".join(f"{t + 5},ChatGPT,{i},{o},{i + o},Conversation log\n" for t, i, o in ROWS),
}


@pytest.mark.parametrize("form", SAME_TRACE)
def test_every_format_and_spelling_gives_the_same_requests(read, form):
    assert [(round(row.at, 6), *row[1:3]) for row in read(SAME_TRACE[form]).rows] == ROWS


@pytest.mark.parametrize(
    ("content", "message", "hints"),
    [
        (timed("timestamp", 0, 4500, 61_000), "line 2: the time '0' could be in seconds", {"time_unit": "ms"}),
        (
            timed("time", "01/02/2024 23:59:46", "01/02/2024 23:59:50.5", "02/02/2024 00:00:47"),
            "line 4: the date 02/02/2024 could start with the day or the month",
            {"day_first": True},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_until_a_hint_settles_it(read, content, message, hints):
    with pytest.raises(SetupError, match=message):
        read(content)
    assert [row[:3] for row in read(content, **hints).rows] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE.replace("1396", "-3"), "line 3: the input length should be a whole number from 0 to 10,000,000"),
        (AZURE.replace(",55", ""), r"line 4: the output length .* \(got nothing\)"),
        (AZURE.replace("1396", "1,396"), "line 3: it has 4 values for 3 columns"),
        (AZURE.replace("374", "0"), "line 2: the input length is 0"),
        (timed("time_s", 1, "#REF!", 3), "line 3: the time should be a number"),
        (timed("time_s", 1, "4,500", 9), "line 3: the comma in 4,500 could mark thousands or decimals"),
        (timed("time_s", 5, 950, "1.020"), "line 4: the point in 1.020 could mark thousands or decimals"),
        (timed("time", "59:46.3", "59:50.8", "00:47.3"), "line 2: the time 59:46.3 has lost its hour"),
        (mooncake((0, 5, 1, [1])) + "\n\n{", "line 3: it is not valid JSON"),
        ('{"isl": 5, "osl": 1, "hash_ids": [1]}', "line 1: the file does not say how many tokens a hash id"),
        ('note,isl,osl\n"two\nlines",5,1\n\nx,5,no\n', "line 5: the output length"),
        (AZURE.replace(",109", ',109,,"a,b"'), "line 3: it has 5 values for 3 columns"),
        (parquet(pl.DataFrame({"isl": [5, None], "osl": [1, 1]})), "line 2: the input length"),
        (parquet(pl.DataFrame({"isl": [[5]], "osl": [1]})), "not numbers, dates or text"),
        (b"PAR1 and no more", "cannot read"),
        (HEADER, "has no requests"),
        (b"", "has no requests"),
        (gzip.compress(AZURE.encode(), mtime=0)[:40], "cannot read"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(read, content, message):
    with pytest.raises(SetupError, match=message):
        read(content)


def test_g1_large_hash_ids_stay_apart_and_a_row_with_too_many_is_named(read):
    apart = read(mooncake((0, 512, 1, [5]), (1, 512, 1, [2**32 + 5]), (2, 512, 1, [2**64 + 5])))
    assert prefix_hit_rate(apart.rows, apart.block_tokens) == 0
    with pytest.raises(SetupError, match="line 2: it has 2 hash ids, but 20 input tokens make 1 in blocks of 512"):
        read(mooncake((0, 512, 1, [5]), (1, 20, 1, [5, 6])))


def test_only_a_whole_prefix_is_a_hit_and_scaling_or_repeating_keeps_the_rate_of_hits(read):
    trace = read(mooncake((0, 1024, 9, [1, 2]), (10, 600, 9, [1, 2]), (20, 1024, 9, [3, 2]), (50, 1024, 9, [1, 4])))
    expected = (600 + 512) / (3 * 1024 + 600)
    assert prefix_hit_rate(trace.rows, trace.block_tokens) == expected
    small = trace.scaled(1 / 8, 2)
    assert small.rows[1][1:3] == (75, 18)
    assert prefix_hit_rate(small.requests(12, rate=1), small.block_tokens) == expected


def test_a_replay_keeps_the_pattern_of_gaps_at_another_rate(read):
    gaps = [b.at - a.at for a, b in pairwise(read(AZURE).requests(6, rate=2))]
    assert gaps == pytest.approx([gap * 1.5 / 91.5 for gap in (4.5, 56.5, 30.5, 4.5, 56.5)])


def test_a_short_replay_draws_on_the_whole_trace(read):
    trace = read("time_s,isl,osl\n" + "".join(f"{number},{number + 1},1\n" for number in range(4000)))
    lengths = [request.input_tokens for request in trace.requests(400, rate=1)]
    assert len(set(lengths)) == 400
    assert sum(lengths) / 400 == pytest.approx(2000, rel=0.01)


def test_rows_without_times_arrive_at_random_and_failed_rows_are_counted(read):
    trace = read("input_tokens,output_tokens\n5,1\n6,0\n7,1\n")
    assert trace.rate is None
    assert "left out: 1, from line 3" in trace.notes[0]
    assert trace.requests(100, rate=10)[-1].at == pytest.approx(10, rel=0.1)


def test_rows_that_share_a_tick_of_a_coarse_clock_are_spread_over_it(read):
    trace = read("time_s,isl,osl\n" + "".join(f"{at},1,1\n" for at in (0, 0, 0, 3, 9, 9)))
    assert [row.at for row in trace.rows] == [0, 1, 2, 3, 9, 10.5]


def test_numbers_in_json_and_parquet_have_no_thousands_marks_and_hash_ids_are_lists(read):
    rows = [{"time_s": at, "isl": 32, "osl": 1, "hash_ids": [7, 8]} for at in (950.0, 1.024)]
    for content in (json.dumps(rows), parquet(pl.DataFrame(rows))):
        assert read(content, block_tokens=16).rows == [(0, 32, 1, (0, 1)), (950 - 1.024, 32, 1, (0, 1))]


@pytest.mark.parametrize(
    ("content", "last_line"),
    [
        ("time_s,note,isl,osl\n" + "".join(f'{n},"a\n\nb",{n},1\n' for n in range(1, 31)), 89),
        (json.dumps([{"time_s": n, "isl": n, "osl": 1} for n in range(1, 31)], indent=1), 147),
        # Only the last rows show that the day comes first, or that the comma is decimal.
        ("time,isl,osl\n" + "".join(f"{n:02}/01/2024 10:00,{n},1\n" for n in range(1, 31)), 31),
        ("time_s;isl;osl\n" + "".join(f"{n},{'500' if n < 30 else '5'};{n};1\n" for n in range(1, 31)), 31),
    ],
    ids=["cells of several lines", "json array", "dates", "decimal commas"],
)
def test_a_file_read_in_many_pieces_gives_the_same_rows_and_lines(read, monkeypatch, content, last_line):
    monkeypatch.setattr(tables, "_PIECE_CHARACTERS", 50)
    trace = read(content)
    assert [row.input_tokens for row in trace.rows] == list(range(1, 31))
    assert len({later.at - row.at for row, later in pairwise(trace.rows)}) == 1
    before, _, after = content.rpartition("1")
    with pytest.raises(SetupError, match=f"line {last_line}: the output length"):
        read(f"{before}-1{after}")


def test_a_file_with_too_many_lines_is_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_LINES", 3)
    with pytest.raises(SetupError, match="over the limit of 3 lines"):
        read(AZURE)


def first_prompt(scenario):
    return scenario.workload.rows[0].input_tokens


def test_helper_processes_share_a_traces_columns(read):
    trace = read(AZURE)
    with Trials(Scenario(trace, Targets(1, 1)), processes=2) as trials:
        assert trials.map(first_prompt, [()] * 2, print) == [374, 374]
        trace.columns[1][0] = 5
        assert trials.map(first_prompt, [()] * 2, print) == [5, 5]


def test_polars_is_loaded_only_to_read_a_table():
    program = "import sys, kvbaton.cli, kvbaton.cli.decide, kvbaton.workloads.trace; print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
