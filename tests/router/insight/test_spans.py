"""Spans, as a collector on loopback gets them."""

import httpx
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.settings_loader import load_settings
from kvbaton_core.stubs import inference_pb2 as pb
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from tests.support.waiting import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CALLER = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


class Collector:
    def __init__(self):
        self.spans, self.resources = [], []

    async def take(self, request):
        batch = ExportTraceServiceRequest.FromString(await request.read())
        self.spans += [span for each in batch.resource_spans for scope in each.scope_spans for span in scope.spans]
        self.resources += [attributes(each.resource) for each in batch.resource_spans]
        return web.Response()

    def of(self, request_id):
        own = {span.name: span for span in self.spans if attributes(span)["kvbaton.request_id"] == request_id}
        return own if "request" in own else None


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.fixture
async def collector(monkeypatch):
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.take)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    collector.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield collector
    await runner.cleanup()


async def test_a_split_request_has_a_span_for_each_phase(collector, start_cluster):
    cluster = await start_cluster("prefill", "decode", otlp_endpoint=collector.url)
    answer = await cluster.client.generate("a secret word", max_tokens=8, ignore_eos=True).result()
    spans = await eventually(lambda: collector.of(answer.request_id))

    root = spans.pop("request")
    places = {name: attributes(span)["kvbaton.process"] for name, span in spans.items()}
    prefill, decode = (worker.id for worker in cluster.workers)
    assert places == {"queue": cluster.router.record.id, "prefill": prefill, "transfer": decode, "decode": decode}
    for span in spans.values():
        assert (span.trace_id, span.parent_span_id) == (root.trace_id, root.span_id)
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano
    first_token_ms = (spans["prefill"].end_time_unix_nano - root.start_time_unix_nano) / 1e6
    assert first_token_ms == pytest.approx(answer.timings.ttft_ms, abs=0.01)
    assert attributes(root)["gen_ai.usage.output_tokens"] == 8
    assert "secret" not in str(collector.spans)


async def test_the_sdks_variables_name_the_service(collector, start_cluster, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat-prod")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=pod-7")
    cluster = await start_cluster("decode", otlp_endpoint=collector.url)
    await cluster.client.generate("Hello", max_tokens=1).result()
    resource, *_ = await eventually(lambda: collector.resources)
    assert (resource["service.name"], resource["service.instance.id"]) == ("chat-prod", "pod-7")


async def test_requests_that_share_an_id_have_traces_of_their_own(collector, start_cluster):
    cluster = await start_cluster("decode", otlp_endpoint=collector.url)
    for _ in range(2):
        await cluster.client.generate("Hi", max_tokens=1, request_id="mine").result()
    await eventually(lambda: sum(span.name == "request" for span in collector.spans) == 2)
    assert {attributes(span)["kvbaton.request_id"] for span in collector.spans} == {"mine"}
    assert len({(span.trace_id, attributes(span)["kvbaton.server_id"]) for span in collector.spans}) == 2


async def test_grpc_and_http_join_the_trace_of_their_caller(collector, start_cluster):
    cluster = await start_cluster("decode", otlp_endpoint=f"{collector.url}/v1/traces")
    async with httpx.AsyncClient(base_url=f"http://{cluster.router.record.http}", trust_env=False) as http:

        async def complete(headers):
            reply = await http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}, headers=headers)
            return reply.headers["x-request-id"]

        ids = [await complete(headers) for headers in (CALLER, {}, {"traceparent": "nonsense"})]
    async with open_channel(cluster.router.record.grpc) as channel:
        request = pb.GenerateRequest(prompt="Hi", sampling=pb.Sampling(max_tokens=1))
        ids += [
            chunk.request_id async for chunk in InferenceStub(channel).Generate(request, metadata=[*CALLER.items()])
        ]
    await eventually(lambda: all(map(collector.of, ids)))

    assert collector.of(ids[0]).keys() == {"request", "queue", "prefill"}
    roots = [collector.of(each)["request"] for each in ids]
    assert [root.parent_span_id.hex() for root in roots] == [PARENT, "", "", PARENT]
    assert [root.trace_id.hex() == TRACE for root in roots] == [True, False, False, True]


async def test_nothing_is_sent_unless_the_setting_asks_for_it(collector, start_cluster, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    cluster = await start_cluster("decode")
    await cluster.client.generate("Hi", max_tokens=2).result()
    await cluster.dispatcher.history.close()  # which would send what is waiting
    assert collector.spans == []
    with pytest.raises(SetupError, match="otlp_endpoint"):
        load_settings(otlp_endpoint="localhost:4318")
