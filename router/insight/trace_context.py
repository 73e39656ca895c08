"""Carries a client's `traceparent` header from the gRPC or HTTP server to the request's own task."""

from contextvars import ContextVar

TRACE_HEADER = "traceparent"
trace_parent: ContextVar[str] = ContextVar(TRACE_HEADER, default="")
