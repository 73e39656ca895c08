"""Which pages of each prefill job can be read, while vLLM runs ahead of the device and may preempt."""

from collections import deque
from collections.abc import Iterable

from kvbaton_core.kv.memory import PageTable


class Exports:
    """Keeps a page table for each choice's request, from its first pass until it loses its pages."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[str, PageTable]] = {}  # by job, then by request
        self._in_flight: deque[list[tuple[PageTable, list[int], int]]] = deque()

    def page_table(self, job_id: str) -> PageTable | None:
        """Returns the table of the choice that is furthest on."""
        return max(self._tables.get(job_id, {}).values(), key=lambda table: table.tokens, default=None)

    def note_launch(self, reached: Iterable[tuple[str, str, list[int], int]]) -> None:
        """Notes a pass, by the job, the request, the pages and the last token of each prompt in it."""
        self._in_flight.append([])
        for job_id, request_id, pages, end in reached:
            table = self._tables.setdefault(job_id, {}).setdefault(request_id, PageTable(job_id))
            self._in_flight[-1].append((table, pages, end))

    def settle(self, passes_in_flight: int) -> None:
        """Settles the tokens of finished passes. Even a cache hit waits: a running pass may be writing it."""
        while len(self._in_flight) > passes_in_flight:
            for table, pages, end in self._in_flight.popleft():
                table.pages, table.tokens = pages, end

    def revoke(self, job_id: str, request_id: str) -> None:
        if table := self._tables.get(job_id, {}).pop(request_id, None):
            table.revoked = True

    def end(self, job_id: str) -> None:
        for table in self._tables.pop(job_id, {}).values():
            table.revoked = True
