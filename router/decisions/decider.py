"""Answers questions with one-token requests, which get admission, cancelling and recovery as any other does."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from grpc import StatusCode

from kvbaton_core.decisions.answers import Decision, Decisions
from kvbaton_core.decisions.calibration import Calibration, softmax
from kvbaton_core.errors import KvbatonError, SetupError, invalid
from kvbaton_core.jobs import MAX_LABEL_IDS, Priority
from kvbaton_core.results import Usage
from router.decisions.plan import QuestionPlan, RawDecisionRequest, calibrations_for, character_count, plan_questions
from router.decisions.prompts import DecisionPrompts, LabelledPrompt, shared_length
from router.errors import ContextError
from router.lifecycle.call import Call, this_call
from router.lifecycle.dispatcher import Dispatcher
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest

_PASSES_AT_ONCE = 16
_TOKENS_WORTH_A_STEP = 48
_PROMPT_BYTES = 2048  # what laying out a prompt costs beside its text, as a size
_LEAST_LOGPROB = -1e4  # for a label that the model rules out


@dataclass(slots=True)
class _Pass:
    """One forward pass: its prompt and labels, and then its result."""

    prompt: list[int]
    label_ids: list[int]
    lettered: bool
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    model: str = ""
    id: str = ""
    client_id: str = ""
    priority: Priority | None = None


class Decider:
    def __init__(self, dispatcher: Dispatcher, calibrations: Sequence[Calibration]) -> None:
        self._dispatcher = dispatcher
        generating = (model for model in dispatcher.models if model.task == "generate")
        self._prompts = {model: DecisionPrompts(model.checkpoint, model.validator.tokenizer) for model in generating}
        self._calibrations = calibrations
        served = {prompts.fingerprint for prompts in self._prompts.values()}
        for calibration in calibrations:
            if dispatcher.catalog.missing and all(calibration.model != model.name for model in dispatcher.models):
                continue  # it may be for a model that failed to load, which is to harm no other
            if calibration.model_fingerprint.partition("+")[0] not in served:  # its adapter may be added later
                names = " or ".join(model.name for model in dispatcher.models)
                raise SetupError(
                    f"the calibration {calibration.id} was made for {calibration.model} with other weights, another "
                    f"tokenizer or another prompt than this {names} has; run `kvbaton calibrate` again"
                )

    async def decide(self, raw: RawDecisionRequest, tenant: str, queue_timeout: float | None = None) -> Decisions:
        """Answers every question, or raises `KvbatonError`. A fault in any question is raised before any work."""
        dispatcher = self._dispatcher
        model = dispatcher.find(raw.model, "generate")
        call, name, prompts = this_call(), model.name_for(raw.model), self._prompts[model]
        call.model, fingerprint = model.name, prompts.fingerprint
        if name != model.name:
            call.adapter = name, model.adapters[name]  # the weights that the calibration is chosen for
            fingerprint += f"+{call.adapter[1]}"
        plans = plan_questions(raw, calibrations_for(raw, name, fingerprint, self._calibrations))
        allowance = dispatcher.allowance(call, tenant)
        call.priority = dispatcher.tenants.policy(tenant).grant(raw.priority)
        with self._counting_refusal(call, tenant, model.name):
            if error := dispatcher.model_refusal(model):
                raise error
            if allowance:
                await allowance.open()
        prepare = partial(_prepare, prompts, raw.state, model.context_len)
        size = character_count(raw.state, plans) + _PROMPT_BYTES * sum(plan.rotations for plan in plans)
        by_question = await off_loop_if_large(size, lambda: [prepare(plan) for plan in plans])
        passes = [each for rotations in by_question for rotation in rotations for each in rotation]
        tokens = sum(len(each.prompt) for each in passes)
        if allowance:
            with self._counting_refusal(call, tenant, model.name):
                await allowance.take_prompt(tokens)
        for number, each in enumerate(passes):
            each.id, each.client_id, each.priority = f"{call.id}-{number}", raw.client_id, raw.priority
            each.model = name
        await self._run_all(passes, tenant, queue_timeout)
        cached = sum(each.cached_tokens for each in passes)
        answers = {plan.id: _decision(plan, rotations) for plan, rotations in zip(plans, by_question, strict=True)}
        usage = Usage(tokens, 0, cached, tokens)
        return Decisions(raw.client_id or call.id, name, fingerprint, answers, usage)

    @contextmanager
    def _counting_refusal(self, call: Call, tenant: str, model: str) -> Iterator[None]:
        try:
            yield
        except KvbatonError as error:
            self._dispatcher.history.note_refusal(error, tenant, call.priority, model)
            raise

    async def _run_all(self, passes: list[_Pass], tenant: str, queue_timeout: float | None) -> None:
        first, *others = passes
        if not others or shared_length([first.prompt, others[0].prompt]) >= _TOKENS_WORTH_A_STEP:
            # Prompts in one step cannot share KV, so one goes ahead to put the repeated part in the cache.
            await self._run(first, tenant, queue_timeout)
            passes, queue_timeout = others, math.inf
        queue = iter(passes)

        async def keep_running() -> None:
            own_queue_timeout = queue_timeout
            for each in queue:
                await self._run(each, tenant, own_queue_timeout)
                own_queue_timeout = math.inf  # or finished answers would be thrown away

        concurrency = min(len(passes), _PASSES_AT_ONCE, max(1, self._dispatcher.settings.max_requests // 4))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(keep_running())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run(self, work: _Pass, tenant: str, queue_timeout: float | None) -> None:
        options = {"max_tokens": 1, "temperature": 0.0}
        raw = RawRequest(
            options,
            work.model,
            token_ids=work.prompt,
            label_ids=tuple(work.label_ids),
            id=work.id,
            client_id=work.client_id,
            priority=work.priority,
        )
        async with aclosing(self._dispatcher.stream(raw, tenant, queue_timeout)) as stream:
            (chunk,) = [chunk async for chunk in stream]
        found = {label.token_id: label.logprob for label in chunk.logprobs[0].top}
        if not found.keys() <= set(work.label_ids):  # it has sent the likeliest tokens, which may leave labels out
            message = "a worker runs a release that cannot answer decisions; try again when the rollout has ended"
            raise KvbatonError(StatusCode.UNAVAILABLE, message)
        work.logprobs = [found.get(label, _LEAST_LOGPROB) for label in work.label_ids]
        work.cached_tokens = chunk.usage.cached_tokens if chunk.usage else 0


def _prepare(prompts: DecisionPrompts, state: str, context_len: int, plan: QuestionPlan) -> list[list[_Pass]]:
    """Returns the forward passes of each of the question's rotations."""
    try:
        rotations = [prompts.build(state, plan.question, plan.layout, by, context_len) for by in plan.shifts]
        if (length := max(len(labelled.prompt) for labelled in rotations)) >= context_len:
            raise ContextError(f"the prompt has {length} tokens, but the context holds {context_len}, answer included")
    except KvbatonError as error:
        make_error = ContextError if isinstance(error, ContextError) else invalid
        raise make_error(f"question {plan.id}: {error}") from None
    return [_passes(labelled) for labelled in rotations]


def _passes(labelled: LabelledPrompt) -> list[_Pass]:
    starts = range(0, len(labelled.label_ids), MAX_LABEL_IDS)
    return [
        _Pass(labelled.prompt, labelled.label_ids[start : start + MAX_LABEL_IDS], labelled.lettered) for start in starts
    ]


def _decision(plan: QuestionPlan, rotations: list[list[_Pass]]) -> Decision:
    logprobs = np.array([[value for each in rotation for value in each.logprobs] for rotation in rotations])
    probabilities = softmax(logprobs).mean(axis=0)
    if plan.calibration:
        probabilities = plan.calibration.apply(probabilities)
    label_mass = min(1.0, float(np.exp(logprobs).sum(axis=1).mean()))
    return Decision.of(
        plan.question, probabilities.tolist(), label_mass, plan.calibration is not None, rotations[0][0].lettered
    )
