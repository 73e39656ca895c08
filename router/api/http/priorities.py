"""Reads a request's priority from the fields that each API has for it. A value that names none is ignored."""

from typing import Any, ClassVar

from kvbaton_core.jobs import Priority
from router.api.http.fields import Fields

OPENAI_TIERS = {Priority.HIGH: "priority", Priority.NORMAL: "default", Priority.BACKGROUND: "flex"}
ANTHROPIC_TIERS = {Priority.HIGH: "priority", Priority.NORMAL: "standard", Priority.BACKGROUND: "batch"}
PRIORITY_NAMES = {
    **{priority.value: priority for priority in Priority},
    **{tier: priority for tiers in (OPENAI_TIERS, ANTHROPIC_TIERS) for priority, tier in tiers.items()},
    **dict.fromkeys(("fast", "ultrafast"), Priority.HIGH),
    **dict.fromkeys(("auto", "scale", "standard_only"), Priority.NORMAL),
}


class PriorityFields(Fields):
    """A request body that may ask for a priority."""

    priority_names: ClassVar[dict[str, Priority]] = PRIORITY_NAMES

    service_tier: Any = None
    priority: Any = None
    """A name, or vLLM's number, of which lower is sooner and 0 is the default."""

    def asked_priority(self) -> Priority | None:
        """Returns what the two fields ask for. One that is left at its default gives way to the other."""
        first, second = self._read(self.priority), self._read(self.service_tier)
        return second or first if first in (None, Priority.NORMAL) else first

    def _read(self, given: Any) -> Priority | None:
        if isinstance(given, str):
            return self.priority_names.get(given.strip().lower())
        if isinstance(given, bool) or not isinstance(given, int | float):
            return None
        return Priority.HIGH if given < 0 else Priority.BACKGROUND if given > 0 else Priority.NORMAL
