"""The load generator, against a server whose timing is known and against a real cluster."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from typer.testing import CliRunner

from kvbaton.bench.load_generator import LoadSpec, Prompts, run_load
from kvbaton.bench.openai_server import OpenAiServer
from kvbaton.bench.sweep_report import clearly_ahead, goodput, margin
from kvbaton.cli import app
from kvbaton.reports.files import write_report
from kvbaton.reports.report import Column, Report, Table
from kvbaton.workloads.outcome import Outcome, summarise
from kvbaton.workloads.shapes import SHAPES
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.errors import SetupError

LOOSE = Targets(60, 60)


async def command(*flags):
    done = await asyncio.to_thread(CliRunner().invoke, app, [*map(str, flags), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


@asynccontextmanager
async def strict_server(answer):
    """It refuses ignore_eos and mostly reports no usage. `answer` yields the pieces of a real request's text."""

    async def chat(request):
        if "ignore_eos" in (body := await request.json()):
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        if (tokens := body["max_tokens"]) == 429:
            return web.json_response({"error": {"message": f"busy at {time.time()}"}}, status=429)
        await (response := web.StreamResponse()).prepare(request)
        await response.write(
            b': hello\r\n\r\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n'
        )
        for position in range(tokens):
            await (asyncio.sleep(0) if tokens == 2 else answer(position))
            await response.write(b'data:{"choices": [{"delta": {"content": "a"}}]}\n\n')
        if tokens == 17:
            usage = {"prompt_tokens": 80, "completion_tokens": 17, "prompt_tokens_details": {"cached_tokens": 40}}
            ending = {"usage": usage, "timings": {"prompt_ms": 1, "restored_n": 20}}
            await response.write(f"data: {json.dumps(ending)}\n\n".encode())
        await response.write(b"" if tokens == 13 else b"data: [DONE]\n\n")
        return response

    application = web.Application()
    application.router.add_post("/v1/chat/completions", chat)
    await (runner := web.AppRunner(application)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with OpenAiServer(f"http://127.0.0.1:{runner.addresses[0][1]}", "any", None) as server:
            await server.describe()
            yield server
    finally:
        await runner.cleanup()


async def test_restored_tokens_are_reported_beside_cached_ones():
    async with strict_server(lambda _: asyncio.sleep(0)) as server:
        outcomes = (await run_load(server, LoadSpec([Request(0, 80, 17)], None, LOOSE), lambda _: None)).outcomes
    figures = summarise(outcomes, LOOSE)
    assert (figures["cache_hit_rate"], figures["restored_rate"]) == (0.5, 0.25)


async def test_requests_go_out_on_time_while_earlier_ones_are_unanswered():
    everyone = asyncio.Barrier(120)  # more than a connection pool usually allows

    async def answer(position):
        await (asyncio.sleep(0.03) if position else everyone.wait())

    async with strict_server(answer) as server:
        requests = [Request(number / 1000, 5, 3) for number in range(120)]
        first, *_ = (await run_load(server, LoadSpec(requests, None, LOOSE), lambda _: None)).outcomes
    assert first.ttft >= 0.119  # the chunk with the role is no token
    assert (first.output_tokens, len(first.gaps), first.cached_tokens) == (3, 2, None)
    assert ["refuses ignore_eos" in server.notes[1], "no usage" in server.notes[0]] == [True, True]


async def test_refusals_and_cut_streams_are_misses_and_a_late_generator_is_flagged():
    async def answer(position):
        time.sleep(0.2 * (position == 0))  # noqa: ASYNC251 - it stalls the generator, which shares this loop

    async with strict_server(answer) as server:
        requests = [Request(0, 5, 3), Request(0.1, 5, 429), Request(0.1, 5, 429), Request(0.1, 5, 13)]
        measured = await run_load(server, LoadSpec(requests, None, LOOSE), lambda _: None)
    figures = summarise(measured.outcomes, LOOSE)
    assert (figures["attainment"], figures["failed"]) == (0.25, 3)
    assert {error[:14]: count for error, count in figures["errors"].items()} == {
        "HTTP 429: busy": 2,
        "the stream end": 1,
    }
    assert measured.generator["saturated"]


async def test_bench_measures_a_cluster_over_grpc_and_http(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    record, flags = cluster.router.record, ("--input", 20, "--output", 4, "--ttft", "60s", "--tpot", "60s")
    found = await command(
        "bench", "--address", record.grpc, *flags, "--shared-prefix", 64, "--concurrency", 1, "--requests", 4
    )
    (run,) = found["runs"]
    assert (run["attainment"], run["split_share"], run["cache_hit_rate"]) == (1, 1, 3 * 64 / (4 * 84))
    assert run["output_tokens_per_second"] * run["seconds"] == pytest.approx(16)
    assert run["prompt_tokens_per_second"] * run["seconds"] == pytest.approx(64 + 4 * 20)

    found = await command(
        "bench", "--url", f"http://{record.http}", *flags, "--rate", 40, "--rate", 20, "--requests", 3
    )
    assert [(run["rate_rps"], run["failed"]) for run in found["runs"]] == [(20, 0), (40, 0)]
    assert (found["server"]["model"], found["goodput_rps"]) == ("tiny", 40)
    assert found["runs"][0]["output_tokens_per_second"] * found["runs"][0]["seconds"] == pytest.approx(12)
    with pytest.raises(SetupError, match="every request failed: INVALID_ARGUMENT"):
        await command("bench", "--address", record.grpc, "--input", 5000, "--requests", 1)


def test_prompts_share_what_the_workload_says_and_nothing_with_another_run():
    first, second = SHAPES["turns"].requests(2, rate=0.01)
    prompts = Prompts(16)
    opening, answer = prompts.make(first), list(range(1000, 1048))
    prompts.note_answer(first, opening + answer)
    assert prompts.make(second)[:-48] == opening + answer
    assert Prompts(16).make(first)[:16] != opening[:16]
    scaled = Prompts(12.5)
    long, short = scaled.make(Request(0, 40, 1, (1, 2, 3, 4))), scaled.make(Request(0, 37, 1, (1, 2, 5)))
    assert (len(long), len(short), long[:25] == short[:25], long[25:37] == short[25:]) == (40, 37, True, False)


def test_a_summary_keeps_prompt_and_generation_rates_apart():
    served = Outcome(0, 100, 11, ttft=1.0, streaming=0.5, cached_tokens=20, prefill=0.4, gaps=[0.04] * 9 + [0.14])
    figures = summarise(
        [served, Outcome(1, 100, 11, ttft=1.0, streaming=2.0), Outcome(4, 9, 9, error="no")], Targets(1, 0.1)
    )
    assert (figures["attainment"], figures["good_requests_per_second"]) == (1 / 3, 1 / 4)
    assert (figures["prompt_tokens_per_second"], figures["output_tokens_per_second"]) == (180 / 4, 22 / 4)
    assert (figures["stream_prompt_tokens_per_second"]["max"], figures["stream_output_tokens_per_second"]["max"]) == (
        200,
        20,
    )
    assert (figures["gap_ms"]["p90"], figures["gap_ms"]["p99"], figures["cache_hit_rate"]) == (40, 140, 0.2)


def test_goodput_is_read_between_rates_and_noise_is_no_lead():
    assert goodput([(1, 1.0), (2, 0.95), (3, 0.75), (4, 0.95)], 0.9) == pytest.approx(2.25)
    assert (goodput([(1, 0.8)], 0.9), goodput([(1, 0.9)], 0.9)) == (0, 1)
    assert margin([1, 2, 3]) == pytest.approx(4.303 / 3**0.5)
    assert clearly_ahead([10, 20, 30], [8, 18.1, 27.9])
    assert not clearly_ahead([10, 20, 30], [11, 15, 29])
    assert not clearly_ahead([10], [1])


def test_a_servers_words_stay_text_in_the_files(tmp_path):
    table = Table("Errors", [Column("error", "error")], [{"error": "=cmd|<script>", "count": -1}])
    write_report(Report("bench", ["<script>"], "", [table], [], ["<script>"], {}), tmp_path)
    assert "<script>" not in (tmp_path / "bench.html").read_text()
    assert (tmp_path / "bench.csv").read_text().splitlines()[1] == "'=cmd|<script>,-1"
