"""The built-in engine: the scheduler, a model and the sampler behind the `Engine` interface."""

from collections.abc import Container, Iterable
from functools import partial
from typing import TYPE_CHECKING

from kvbaton_core.engine.builtin.adapters import AdapterTable, read_updates
from kvbaton_core.engine.builtin.config import ModelConfig
from kvbaton_core.engine.builtin.host_cache import HostCache
from kvbaton_core.engine.builtin.model import AdapterWeights, Logits, Model, Span
from kvbaton_core.engine.builtin.picks import Pick, Sampler
from kvbaton_core.engine.grammar import GrammarCompiler
from kvbaton_core.engine.grammar_queue import GrammarQueue
from kvbaton_core.engine.interface import EngineStats, Report
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.engine.scheduler import Sample, Scheduler, StepPlan, Work
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import Job, JobEvent, PromptLogprobs
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageTable

if TYPE_CHECKING:
    from kvbaton_core.adapters import Adapter
    from kvbaton_core.engine.builtin.kv_cache import KvCache

_TOUCHED_AHEAD_BYTES = 256 << 20  # not the whole cache, so that a laptop that serves one chat keeps its memory


class BuiltinEngine:
    passes_in_flight = 0
    adapter_slots, warm_adapters = 0, ()

    def __init__(
        self,
        model: Model,
        cache: "HostCache | KvCache",
        kv_format: KvFormat,
        config: ModelConfig,
        options: BuiltinOptions,
        compiler: GrammarCompiler,
        sampler: Sampler,
    ) -> None:
        self.model = model
        self.sampler = sampler
        self.kv_format = kv_format
        self.page_count = len(cache.keys)
        self.context = min(config.max_context, self.page_count * cache.block_size)
        self.step_tokens = options.step_tokens
        self.kv_memory = cache.new_memory(kv_format)
        self._cache = cache
        self.touched_pages = 0 if isinstance(cache, HostCache) or cache.host else self.page_count
        self._scheduler = Scheduler(
            self.page_count, cache.block_size, options.step_tokens, cache.copy_page, options.draft_tokens
        )
        self.pace = self._scheduler.pace
        self._grammars = GrammarQueue(compiler, self.abort)
        self._config = config
        self._adapters = AdapterTable()

    @property
    def adapters(self) -> Container[str]:
        return self._adapters.by_hash

    def step(self, report: Report) -> bool:
        if refusals := self._adapters.take_refusals() + self._grammars.start_ready():
            report(refusals)
        if self._adapters.by_job:
            self._adapters.drop_ended(lambda job_id: bool(self._scheduler.lead(job_id)) or job_id in self._grammars)
        plan = self._scheduler.schedule()
        if not plan.work:
            return self._grammars.wait_briefly()
        report([*plan.started])  # ahead of the pass, so that a decode worker can get ready while it runs
        scored, samples = self._run(plan)
        report(self._refuse_failed_grammars(list(samples), [*scored, *self._scheduler.update(plan, samples)]))
        return True

    def _run(self, plan: StepPlan) -> tuple[list[PromptLogprobs], dict[Sequence, Sample]]:
        works = sorted(plan.work, key=lambda work: work.sequence.job.adapter) if self._adapters.by_job else plan.work
        spans = [self._span(work) for work in works]
        logits, end = self.model.forward(spans), 0
        scored, picks = [], list[Pick]()
        for work, span in zip(works, spans, strict=True):
            start, end = end, end + span.logit_rows
            if span.scored:
                scored.append(self._score(work.sequence, logits[start:end]))
            picks += (Pick(sequence, end - 1 - len(work.drafts), work.drafts) for sequence in work.samplers)
        samples = self.sampler.sample(logits, picks)
        return scored, {pick.sequence: sample for pick, sample in zip(picks, samples, strict=True)}

    def _span(self, work: Work) -> Span:
        sequence, job, start = work.sequence, work.sequence.job, work.sequence.computed
        tokens = [*sequence.tokens[start : start + work.count], *work.drafts]
        adapter = self._adapters.by_job[job.id] if job.adapter else None
        return Span(tokens, start, sequence.pages, bool(work.samplers), len(work.drafts), work.scored_rows, adapter)

    def _score(self, sequence: Sequence, logits: Logits) -> PromptLogprobs:
        """Scores as many of the sequence's unscored tokens as the rows predict, and counts them as done."""
        job, start = sequence.job, sequence.logits_from + 1
        tokens = job.prompt[start : start + len(logits)]
        sequence.unscored -= len(tokens)
        return self.sampler.score(job.id, start, logits[: len(tokens)], tokens, job.sampling.prompt_logprobs or 0)

    def _refuse_failed_grammars(self, sampled: list[Sequence], events: list[JobEvent]) -> list[JobEvent]:
        """Replaces a job's events with a refusal if its grammar failed, so its stop token is not taken for a finish."""
        failures = {
            each.job.id: each.constraint.failure for each in sampled if each.constraint and each.constraint.failure
        }
        sound = [event for event in events if event.job_id not in failures]
        return [*sound, *(self._grammars.refuse(job_id, failure) for job_id, failure in failures.items())]

    def why_not(self, job: Job) -> str | None:
        return self._grammars.why_not(job)

    def read_adapter(self, adapter: "Adapter") -> AdapterWeights:
        return self.model.pack_adapter(read_updates(adapter, self._config))

    def add_adapter(self, adapter: "Adapter", weights: AdapterWeights) -> None:
        self._adapters.by_hash.setdefault(adapter.hash, weights)

    def remove_adapter(self, adapter_hash: str) -> None:
        self._adapters.by_hash.pop(adapter_hash, None)

    def add(self, job: Job) -> None:
        if self._adapters.admit(job):
            self._grammars.add(job, partial(self._scheduler.add, job))

    def prefill(self, job: Job) -> None:
        if self._adapters.admit(job):
            self._grammars.add(job, partial(self._scheduler.add, job, prefill_only=True))

    def page_table(self, job_id: str) -> PageTable | None:
        """Returns a table that is never revoked, since the scheduler preempts no job that is in a hand-off."""
        sequence = self._scheduler.lead(job_id)
        return PageTable(job_id, sequence.pages, sequence.computed) if sequence else None

    def cached_pages(self, hashes: Iterable[bytes]) -> list[int]:
        return self._scheduler.pool.find_prefix(hashes)

    def reserve(self, job: Job) -> int | None:
        cached = self._scheduler.reserve(job) if self._adapters.hold(job) else None
        if cached is not None:
            self._grammars.reserve(job)
        return cached

    def reservations(self) -> dict[str, int]:
        return self._scheduler.reservations()

    def commit(self, job_id: str, end: int) -> None:
        sequence = self._scheduler.reservation(job_id)
        if sequence is not None and end > sequence.computed:
            self._scheduler.advance(sequence, end)

    def resume(self, job_id: str, first_tokens: dict[int, int]) -> None:
        self._grammars.resume(job_id, first_tokens, partial(self._scheduler.resume, job_id, first_tokens))

    def abort(self, job_id: str, choice: int | None = None) -> None:
        if self._grammars.abort(job_id, choice):
            self._scheduler.abort(job_id, choice)

    def touch_pages(self) -> bool:
        pool = self._scheduler.pool  # it gives out unused pages in order
        end = min(pool.size, pool.cached + _TOUCHED_AHEAD_BYTES // self.kv_format.page_bytes)
        if pool.held or (page := next(filter(pool.is_blank, range(self.touched_pages, end)), None)) is None:
            return False
        self._cache.halves[:, page] = 0
        self.touched_pages = page + 1
        return True

    def take_cache_changes(self) -> dict[bytes, bool]:
        return self._scheduler.pool.take_changes()

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        stats.active_requests += self._grammars.new_jobs
        return stats

    def reset_stats(self) -> None:
        self._scheduler.reset_stats()

    def close(self) -> None:
        self._grammars.close()
