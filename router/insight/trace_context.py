"""The trace that a client's request belongs to, on its way from a front door to the request's own task."""

from contextvars import ContextVar

TRACE_HEADER = "traceparent"
trace_parent: ContextVar[str] = ContextVar(TRACE_HEADER, default="")
