"""Starts a cluster and keeps it running. Imports point down: launch, supervisor, control, actors, release, sizing."""

from collections.abc import Callable

PACKAGE_NAMES = ("kvbaton", "kvbaton_core", "router", "prefill_worker", "decode_worker")
CONTROL_LABEL = "kvbaton/control"
"""The label of a Ray head that is for the supervisor alone. Another node on its host takes workers and routers."""

Progress = Callable[[str], None]
"""A callback that shows one line of progress to the user."""
