"""vLLM's `EngineCore` behind the `Engine` interface."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvbaton_core.adapters import Adapter
from kvbaton_core.engine.grammar import Constraint, Constraints, GrammarCompiler
from kvbaton_core.engine.grammar_queue import GrammarQueue
from kvbaton_core.engine.interface import EngineStats, Report, adapter_refusal
from kvbaton_core.engine.vllm.background import BackgroundRequests
from kvbaton_core.engine.vllm.cache_events import CacheEvents
from kvbaton_core.engine.vllm.cache_layout import CacheLayout
from kvbaton_core.engine.vllm.exports import Exports
from kvbaton_core.engine.vllm.grammar import MaskAllocator, constrain
from kvbaton_core.engine.vllm.images import VllmImageProcessor
from kvbaton_core.engine.vllm.lora import Adapters
from kvbaton_core.engine.vllm.pixels import PixelLoader
from kvbaton_core.engine.vllm.requests import RequestMaker
from kvbaton_core.engine.vllm.reservations import Reservations
from kvbaton_core.engine.vllm.scheduler import PrioritySteps
from kvbaton_core.jobs import Drafted, Job, JobEvent, PromptLogprobs, Recomputed, Refused, Sampling, Started, Token
from kvbaton_core.kv.memory import KvMemory, PageTable
from kvbaton_core.rates import Pace


@dataclass(slots=True)
class _Run:
    """A job in vLLM, where each choice is a request of its own. They share the prompt through the prefix cache."""

    job: Job
    requests: dict[int, Request]
    """The unfinished requests, by choice."""
    started: bool = False
    prefill_only: bool = False
    unscored: int = 0
    """How many tokens at the prompt's end still need their log probabilities reported."""
    held: list[JobEvent] = field(default_factory=list)
    """Tokens that wait for those. A prefill job's also wait for each other, since the router hands them on together."""


@dataclass(slots=True)
class _Choice:
    run: _Run
    index: int
    position: int
    furthest: int
    """The most that has been computed, on any worker. Work below this mark is a recompute."""
    constraint: Constraint | None


class VllmEngine:
    def __init__(
        self,
        core: EngineCore,
        kv_memory: KvMemory,
        compiler: GrammarCompiler,
        image_processor: VllmImageProcessor | None = None,
    ) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._connector = core.scheduler.connector
        self._pool = core.scheduler.kv_cache_manager.block_pool
        self.kv_memory = kv_memory
        self.kv_format = kv_format = kv_memory.format
        self.page_count: int = self._pool.num_gpu_blocks - 1  # vLLM keeps one for padding
        self.context: int = min(core.scheduler.max_model_len, self.page_count * core.scheduler.block_size)
        self.step_tokens: int = core.scheduler.max_num_scheduled_tokens
        self.pace = core.scheduler.pace = Pace()

        self.image_processor = image_processor
        self._pixels = PixelLoader(core, image_processor) if image_processor else None
        core.scheduler.load_pixels = self._load_pixels
        self._adapters = Adapters(core)
        self.adapter_slots = self._adapters.slots
        self._refusals: list[JobEvent] = []  # for the next step to report

        self._maker = RequestMaker(kv_format.block_size, core.vllm_config.use_v2_model_runner, self._adapters.loaded)
        self._reservations = Reservations(core, self._maker, kv_format, self.page_count)
        self._exports = Exports()
        self._priority_steps = PrioritySteps(core.scheduler)
        self._background = core.scheduler.background = BackgroundRequests(core, self._reservations.expect_kv)
        self._runs: dict[str, _Run] = {}
        self._choices: dict[str, _Choice] = {}  # by request id
        self._stats = EngineStats()
        self._cache_events = CacheEvents(CacheLayout(core.scheduler.kv_cache_config).indexed_groups)
        core.scheduler.kv_event_publisher = self._cache_events
        self._grammars = GrammarQueue(compiler, self.abort)
        core.structured_output_manager.backend = MaskAllocator(compiler.vocab_size)

    @property
    def adapters(self) -> frozenset[str]:
        return self._adapters.offered

    @property
    def warm_adapters(self) -> tuple[str, ...]:
        return tuple(sorted(self._adapters.in_slots))

    @property
    def passes_in_flight(self) -> int:
        """The launched passes, less the empty ones that vLLM queues while a request waits for pages."""
        return sum(scheduled.total_num_scheduled_tokens > 0 for _, scheduled, _ in self._core.batch_queue or ())

    def warm_up(self) -> None:
        self.add(Job("warm-up", [0], Sampling(max_tokens=2, temperature=1, top_p=0.5, presence_penalty=1, logprobs=1)))
        while self.step(lambda events: None):
            pass
        self.reset_stats()

    def step(self, report: Report) -> bool:
        if refusals := self._refusals + self._grammars.start_ready():
            self._refusals = []
            report(refusals)
        before, in_flight = replace(self._stats), self.passes_in_flight
        self._scheduler.on_scheduled = lambda scheduled: report(self._note_scheduled(scheduled))
        self._scheduler.drafts, self._scheduler.scored = {}, {}
        with self._priority_steps.step():
            outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        self._exports.settle(self.passes_in_flight)
        results = [output for batch in (outputs or {}).values() for output in batch.outputs]
        scored = [event for each in self._scheduler.scored.items() for event in self._note_scored(*each)]
        report(scored + [event for output in results for event in self._note_output(output)])
        # A step that only preempted, or only collected the step before it, may have freed pages for more.
        moved = bool(in_flight or self.passes_in_flight) or self._stats != before
        tries_again = self._priority_steps.is_priority_step or self._background.tries_again
        if self._pixels:
            tries_again |= self._pixels.end_step(partial(self._refuse, report), is_idle=not moved)
        return moved or tries_again or self._grammars.wait_briefly()

    def why_not(self, job: Job) -> str | None:
        sampling = job.sampling
        if self._core.use_spec_decode and (sampling.min_p or sampling.logit_bias):
            return "vLLM supports neither min_p nor logit_bias with speculative decoding"
        if self._core.use_spec_decode and sampling.label_ids:
            return "vLLM cannot read a decision's labels with speculative decoding"
        if sampling.prompt_logprobs is not None and self._core.vllm_config.cache_config.kv_sharing_fast_prefill:
            return "vLLM cannot give a prompt's log probabilities with kv_sharing_fast_prefill"
        if job.images and not self.image_processor:
            return "the worker takes no images"
        if job.images and self.image_processor and (reason := self.image_processor.why_not(job.images)):
            return reason
        return self._grammars.why_not(job)

    def read_adapter(self, adapter: Adapter) -> Any:
        return self._adapters.read(adapter)

    def add_adapter(self, adapter: Adapter, weights: Any) -> None:
        self._adapters.add(adapter, weights)

    def remove_adapter(self, adapter_hash: str) -> None:
        self._adapters.remove(adapter_hash)

    def add(self, job: Job) -> None:
        self._add(job, prefill_only=False)

    def prefill(self, job: Job) -> None:
        self._add(job, prefill_only=True)

    def page_table(self, job_id: str) -> PageTable | None:
        if self.kv_format.direct and self._connector.leased_pages(job_id) is not None:
            return PageTable(job_id, tokens=len(self._runs[job_id].job.prompt))
        return self._reservations.page_table(job_id) or self._exports.page_table(job_id)

    def cached_pages(self, hashes: Iterable[bytes]) -> list[int]:
        found = (self._pool.get_cached_block(block_hash, [0]) for block_hash in hashes)
        return [block.block_id for (block,) in takewhile(bool, found)]

    def reserve(self, job: Job) -> int | None:
        cached = self._reservations.reserve(job) if self._adapters.hold(job) else None
        if cached is None:
            self._adapters.release(job.id)
        else:
            self._grammars.reserve(job)
        return cached

    def reservations(self) -> dict[str, int]:
        return self._reservations.pages()

    def commit(self, job_id: str, end: int) -> None:
        self._reservations.commit(job_id, end)

    def resume(self, job_id: str, first_tokens: dict[int, int]) -> None:
        self._grammars.resume(job_id, first_tokens, partial(self._resume_reservation, job_id, first_tokens))

    def abort(self, job_id: str, choice: int | None = None) -> None:
        if not self._grammars.abort(job_id, choice):
            return
        self._reservations.cancel(job_id)
        if run := self._runs.get(job_id):
            if run.prefill_only:
                self._exports.end(job_id)
                self._connector.end_lease(job_id)
                run.prefill_only = False
            aborted = [request.request_id for index, request in run.requests.items() if choice in (None, index)]
            self._core.abort_requests(aborted)
            self._forget(run, aborted)
        else:
            self._adapters.release(job_id)

    def touch_pages(self) -> bool:
        return False  # vLLM fills its cache with zeros as it starts

    def take_cache_changes(self) -> dict[bytes, bool]:
        self._cache_events.note(self._scheduler.kv_cache_manager.take_events())  # those from between steps
        return self._cache_events.take_changes()

    def stats(self) -> EngineStats:
        return replace(
            self._stats,
            active_requests=len(self._runs) + len(self._reservations) + self._grammars.new_jobs,
            kv_pages_held=self.page_count - self._pool.get_num_free_blocks(),
            kv_pages_cached=self._cache_events.block_count,
        )

    def reset_stats(self) -> None:
        self._stats = EngineStats()

    def close(self) -> None:
        self._grammars.close()
        if self.image_processor:
            self.image_processor.close()
        self._core.shutdown()

    def _add(self, job: Job, prefill_only: bool) -> None:
        if self._adapters.hold(job):
            self._grammars.add(job, partial(self._start, self._new_run(job, prefill_only)))
        else:
            self._refusals.append(adapter_refusal(job))

    def _refuse(self, report: Report, refusal: Refused) -> None:
        self.abort(refusal.job_id)
        report([refusal])

    def _load_pixels(self, request: Request, computed: int) -> bool:
        assert self._pixels
        return self._pixels.load(self._choices[request.request_id].run.job, request, computed)

    def _new_run(self, job: Job, prefill_only: bool) -> _Run:
        run, max_tokens = _Run(job, {}, prefill_only=prefill_only), 1 if prefill_only else job.sampling.max_tokens
        if job.sampling.prompt_logprobs is not None:
            run.unscored = len(job.prompt) - 1
        for choice, generated in job.choices.items():
            scores = bool(run.unscored) and not run.requests  # the first choice does so for all
            run.requests[choice] = self._maker.make(f"{job.id}/{choice}", job, choice, generated, max_tokens, scores)
        return run

    def _resume_reservation(self, job_id: str, first_tokens: dict[int, int], constraints: Constraints) -> None:
        if resumed := self._reservations.resume(job_id, first_tokens):
            self._start(_Run(*resumed, started=True), constraints)

    def _start(self, run: _Run, constraints: Constraints) -> None:
        self._runs[run.job.id] = run
        if run.prefill_only:
            self._connector.lease_when_done(run.job.id, [request.request_id for request in run.requests.values()])
        for index, request in run.requests.items():
            if run.prefill_only:  # it may not be paused, since its peer waits with pages reserved
                request.priority = min(request.priority, 0)
            position = request.num_output_tokens
            furthest = request.num_tokens - 1 if position else 0
            self._choices[request.request_id] = _Choice(run, index, position, furthest, constraints.get(index))
            if constraints:
                constrain(request, constraints[index])
            self._core.add_request(request)

    def _forget(self, run: _Run, request_ids: list[str]) -> None:
        for request_id in request_ids:
            del run.requests[self._choices.pop(request_id).index]
        if not run.requests and not run.prefill_only:
            del self._runs[run.job.id]
            self._adapters.release(run.job.id)
            if self._pixels:
                self._pixels.forget(run.job.id)

    def _note_scheduled(self, scheduled: SchedulerOutput) -> list[JobEvent]:
        self._stats.steps += scheduled.total_num_scheduled_tokens > 0
        self._stats.preemptions += len(scheduled.preempted_req_ids or ())
        if not self.kv_format.direct:  # a pull waits for the whole prompt
            self._note_exports(scheduled)
        if self._pixels:
            self._pixels.note_scheduled(scheduled)
        if self._adapters.loaded:
            self._adapters.note_use(self._choices[each].run.job.adapter for each in scheduled.num_scheduled_tokens)
        events: list[JobEvent] = []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            choice = self._choices[request_id]
            run, request = choice.run, choice.run.requests[choice.index]
            start, end = request.num_computed_tokens - count, request.num_computed_tokens
            if not run.started:
                run.started = True
                events.append(Started(run.job.id, start))
            if again := self._stats.count_work(start, end, len(run.job.prompt), choice.furthest):
                events.append(Recomputed(run.job.id, again))
            choice.furthest = max(choice.furthest, min(end, request.num_tokens))  # a draft may yet be rejected
        return events

    def _note_exports(self, scheduled: SchedulerOutput) -> None:
        for request_id in scheduled.preempted_req_ids or ():
            if choice := self._choices.get(request_id):
                self._exports.revoke(choice.run.job.id, request_id)
        if scheduled.total_num_scheduled_tokens:
            choices = (self._choices[request_id] for request_id in scheduled.num_scheduled_tokens)
            prompts = [(each.run.job, each.run.requests[each.index]) for each in choices if each.run.prefill_only]
            self._exports.note_launch(
                (job.id, it.request_id, self._connector.pages_of(it), min(it.num_computed_tokens, len(job.prompt)))
                for job, it in prompts
            )

    def _note_scored(self, request_id: str, results: list[PromptLogprobs]) -> list[JobEvent]:
        """Returns the rows that are new. After a preemption, vLLM starts the prompt again."""
        events: list[JobEvent] = []
        if choice := self._choices.get(request_id):
            run, length = choice.run, len(choice.run.job.prompt)
            for rows in results:
                if rows.end > (start := length - run.unscored):
                    events.append(replace(rows.between(start, rows.end), job_id=run.job.id))
                    run.unscored = length - rows.end
            run.requests[choice.index].skip_reading_prefix_cache = bool(run.unscored)
        return events

    def _note_output(self, output: EngineCoreOutput) -> list[JobEvent]:
        choice = self._choices.get(output.request_id)
        if choice is None:
            return []
        run = choice.run
        self._reservations.check_copies(run.job.id)
        if choice.constraint and choice.constraint.failure:
            return [self._grammars.refuse(run.job.id, choice.constraint.failure)]
        if output.finished and not output.new_token_ids:
            self.abort(run.job.id)
            return [Refused(run.job.id, f"vLLM ended it with the reason {output.finish_reason}")]
        tokens = [self._token(choice, output, offset) for offset in range(len(output.new_token_ids))]
        if output.finished:
            self._forget(run, [output.request_id])
        if not run.prefill_only:
            if drafts := self._scheduler.drafts.get(output.request_id):
                run.held.append(Drafted(run.job.id, *drafts))
        elif output.finished and run.requests:  # only the last choice to finish keeps its pages
            self._exports.revoke(run.job.id, output.request_id)
        run.held += tokens
        if run.unscored or (run.prefill_only and run.requests):
            return []
        events, run.held = run.held, []
        return events

    def _token(self, choice: _Choice, output: EngineCoreOutput, offset: int) -> JobEvent:
        job, token_id = choice.run.job, output.new_token_ids[offset]
        logprob, top = None, {}
        if job.sampling.logprobs is not None:
            # The sampled token comes first, then as many of the best as any request in the batch asked for.
            ids, values = output.new_logprobs.logprob_token_ids[offset], output.new_logprobs.logprobs[offset]
            best = slice(1, 1 + job.sampling.logprobs)
            logprob, top = float(values[0]), dict(zip(ids[best].tolist(), values[best].tolist(), strict=True))
        self._stats.tokens_generated += 1
        choice.position += 1
        reason = job.sampling.finish_reason(token_id, choice.position)
        return Token(job.id, choice.index, choice.position - 1, token_id, reason, logprob, top)
