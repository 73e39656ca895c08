"""Puts a cluster together and keeps it so: checks, the model download, Redis, Ray, the supervisor and the actors."""

from collections.abc import Callable

PACKAGE_NAMES = ("kvbaton", "kvbaton_core", "router", "prefill_worker", "decode_worker")

Progress = Callable[[str], None]
"""Takes one line for the user."""
