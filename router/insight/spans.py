"""OpenTelemetry spans. The router makes them all when a request ends, from what its workers have reported.

So they are on one clock, the token path pays nothing, and only routers need a way to the collector.
"""

import os
from dataclasses import asdict
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.insight.record import Record
from router.insight.trace_context import TRACE_HEADER, trace_parent

_PATH = "/v1/traces"
_EXPORT_SECONDS = 3
_TIMEOUT_VARIABLES = ("OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT")


class Spans:
    def __init__(self, endpoint: str, model: str, router_id: str) -> None:
        self._model = model
        defaults = Resource.create({"service.name": "kvbaton", "service.instance.id": router_id})
        resource = defaults.merge(OTELResourceDetector().detect())  # so that the operator's variables win
        timeout = None if any(map(os.environ.get, _TIMEOUT_VARIABLES)) else _EXPORT_SECONDS
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix(_PATH) + _PATH, timeout=timeout)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))  # a bounded queue, and a thread of its own
        self._tracer = self._provider.get_tracer("kvbaton")

    def add(self, record: Record) -> None:
        timings, identity = record.timings, {"kvbaton.request_id": record.id}
        if record.server_id:
            identity["kvbaton.server_id"] = record.server_id

        def epoch_ns(milliseconds: float) -> int:
            return round(record.arrived_at * 1e9) + round(min(milliseconds, record.total_ms) * 1e6)

        model = record.model or self._model
        attributes: dict[str, Any] = {
            **identity,
            "kvbaton.model": model,
            **{f"kvbaton.{name}": value for name, value in asdict(timings).items()},
            "kvbaton.outcome": record.outcome,
            "gen_ai.request.model": record.adapter or model,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": timings.predicted_n,
        }
        caller = TraceContextTextMapPropagator().extract({TRACE_HEADER: trace_parent.get()})
        root = self._tracer.start_span("request", caller, SpanKind.SERVER, attributes, start_time=epoch_ns(0))
        if record.error:
            root.set_status(StatusCode.ERROR, record.error)
        parent, handed_over = set_span_in_context(root), timings.ttft_ms + record.phases_ms["transfer"]
        # A transfer begins with the prefill, and ships each chunk while the next is computed.
        for name, happened, start, end, process in (
            ("load", timings.load_ms, 0, timings.load_ms, record.router),
            ("queue", True, timings.load_ms, timings.queue_ms, record.router),
            ("prefill", timings.prompt_ms, timings.queue_ms, timings.ttft_ms, timings.prefill_worker),
            ("transfer", timings.transfer_bytes, timings.queue_ms, handed_over, timings.decode_worker),
            ("decode", record.gaps, handed_over, timings.ttft_ms + timings.predicted_ms, timings.decode_worker),
        ):
            if happened:
                own = identity | {"kvbaton.process": process}
                span = self._tracer.start_span(name, parent, attributes=own, start_time=epoch_ns(start))
                span.end(epoch_ns(end))
        root.end(epoch_ns(record.total_ms))

    def close(self) -> None:
        """Exports the spans that are still queued, so it may block."""
        self._provider.shutdown()
