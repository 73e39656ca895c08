"""Keeps a job out of its engine while another thread compiles its grammar, so that running streams never wait."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from kvbaton_core.engine.grammar import Constraints, GrammarCompiler
from kvbaton_core.jobs import Job, JobEvent, Refused

_THREADS = 4  # so that a quick grammar does not queue behind one slow one
_IDLE_WAIT_SECONDS = 0.005  # the longest that an idle engine's next command waits

Start = Callable[[Constraints], None]


@dataclass(slots=True)
class _Entry:
    constraints: Future[Constraints]
    start: Start | None = None
    """None while a reserved job waits for its first tokens."""
    first_tokens: dict[int, int] = field(default_factory=dict)
    aborted_choices: list[int] = field(default_factory=list)


class GrammarQueue:
    """Starts each job once its grammar is compiled, or at once if it has none. It is for the engine's thread only."""

    def __init__(self, compiler: GrammarCompiler, abort: Callable[[str, int | None], None]) -> None:
        self._compiler = compiler
        self._abort = abort
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self._entries: dict[str, _Entry] = {}

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._entries

    @property
    def new_jobs(self) -> int:
        """The number of waiting jobs that the engine does not count yet."""
        return sum(bool(entry.start and not entry.first_tokens) for entry in self._entries.values())

    def why_not(self, job: Job) -> str | None:
        """Returns why the job's grammar cannot be enforced, or None. Any thread may call this one."""
        return self._compiler.unavailable_reason if job.sampling.grammar else None

    def add(self, job: Job, start: Start) -> None:
        self.reserve(job)
        self.resume(job.id, {}, start)

    def reserve(self, job: Job) -> None:
        """Starts compiling the job's grammar, so that this overlaps the KV transfer."""
        if job.sampling.grammar:
            self._entries[job.id] = _Entry(self._threads.submit(self._compiler.constraints, job))

    def resume(self, job_id: str, first_tokens: dict[int, int], start: Start) -> None:
        if entry := self._entries.get(job_id):
            entry.start, entry.first_tokens = start, first_tokens
        else:
            start({})

    def abort(self, job_id: str, choice: int | None) -> bool:
        """Returns whether the engine should abort it now. One choice of a waiting job is aborted once it starts."""
        entry = self._entries.get(job_id)
        if entry and choice is not None:
            entry.aborted_choices.append(choice)
            return False
        if entry:
            self._entries.pop(job_id).constraints.cancel()
        return True

    def start_ready(self) -> list[JobEvent]:
        """Starts the jobs whose grammars are compiled. Returns a refusal for each one whose grammar failed."""
        refusals: list[JobEvent] = []
        for job_id, entry in list(self._entries.items()):
            if entry.start and entry.constraints.done():
                del self._entries[job_id]
                if failure := self._start(job_id, entry, entry.start):
                    refusals.append(self.refuse(job_id, failure))
        return refusals

    def refuse(self, job_id: str, failure: str) -> Refused:
        self._abort(job_id, None)
        return Refused(job_id, failure, unsupported=True)

    def wait_briefly(self) -> bool:
        """Lets an idle engine wait a moment for a grammar. Returns whether it should step again."""
        awaited = [entry.constraints for entry in self._entries.values() if entry.start]
        if awaited:
            wait(awaited, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return bool(awaited)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start(self, job_id: str, entry: _Entry, start: Start) -> str:
        if error := entry.constraints.exception():
            return f"the schema cannot be enforced: {error}"
        constraints = entry.constraints.result()
        for choice, constraint in constraints.items():
            if choice in entry.first_tokens:
                constraint.advance([entry.first_tokens[choice]])
            if constraint.failure:
                return constraint.failure
        start(constraints)
        for choice in entry.aborted_choices:
            self._abort(job_id, choice)
        return ""
