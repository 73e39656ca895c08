"""Counts what each tenant uses on this router, and adds it to the cluster's usage store exactly once."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import defaultdict

from kvbaton_core.errors import SetupError
from kvbaton_core.registry.answers import AnswerMark
from kvbaton_core.results import Usage
from kvbaton_core.tasks import within
from kvbaton_core.tenants import tenant_name
from kvbaton_core.usage import COUNTS, HOUR_SECONDS, UsageRow, UsageStore
from router.lifecycle.resume import AnswerLedger

logger = logging.getLogger(__name__)
SAVE_SECONDS = 0.5
_STORE_SECONDS = 10
_CLOSE_SECONDS = 2


class UsageMeter:
    def __init__(self, model: str, ledger: AnswerLedger) -> None:
        """`model` is the name for usage that is noted with none."""
        self.store: UsageStore | None = None
        self.problem = ""
        """Why the counts cannot be saved now. They are kept until they can."""
        self._model = model
        self._ledger = ledger
        self._unmarked: list[tuple[str, str, Usage, AnswerMark]] = []  # with their tenants and models
        self._writer, self._batch_count = secrets.token_hex(8), 0
        self._unsent: dict[tuple[int, str, str], list[int]] = defaultdict(lambda: [0] * len(COUNTS))
        """By hour, tenant and model."""
        self._unconfirmed: list[UsageRow] = []
        self._marking, self._saving = asyncio.Lock(), asyncio.Lock()

    def note(self, tenant: str, requests: int, usage: Usage, model: str = "") -> None:
        counts = self._unsent[int(time.time() // HOUR_SECONDS) * HOUR_SECONDS, tenant, model or self._model]
        for index, amount in enumerate((requests, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)):
            counts[index] += amount

    def note_resumable(self, tenant: str, usage: Usage, mark: AnswerMark, model: str) -> None:
        """Notes an answer's usage so far, of which another router may have counted a part."""
        self._unmarked.append((tenant, model, usage, mark))

    async def read(self, since: int, until: int, period_seconds: int) -> list[UsageRow]:
        """Returns the cluster's usage, with all that this router has counted, or raises `SetupError`."""
        await self._save()
        if self.problem or not self.store:
            raise SetupError(self.problem or "this router keeps no usage")
        try:
            return await within(self.store.read(since, until, period_seconds), _STORE_SECONDS)
        except TimeoutError:
            raise SetupError(f"the usage was not read within {_STORE_SECONDS} s; ask for a shorter period") from None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await self._save()

    async def close(self) -> None:
        """Saves the last counts. If that fails they go to the log, from which they can still be billed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._save()
                while self.problem:
                    await asyncio.sleep(SAVE_SECONDS)
                    await self._save()
        self._note_marked([None] * len(self._unmarked))
        for row in [*self._unconfirmed, *self._take_rows()] if self.store else ():
            fields = dict(zip(("hour", "tenant", "model", *COUNTS), row, strict=True))
            logger.error("usage may not have been saved", extra={"fields": fields})

    async def _save(self) -> None:
        """Sends all that is noted. A batch with no reply is sent again as it was, and the store adds it once."""
        async with self._marking:
            if self._unmarked:
                self._note_marked(await self._ledger.add([mark for *_, mark in self._unmarked]))
        if not self.store:
            return
        try:
            async with self._saving, asyncio.timeout(_STORE_SECONDS):
                if self._unconfirmed:
                    await self.store.add(self._writer, self._batch_count, self._unconfirmed)
                if self._unsent:
                    self._batch_count, self._unconfirmed = self._batch_count + 1, self._take_rows()
                    await self.store.add(self._writer, self._batch_count, self._unconfirmed)
                self._unconfirmed, self.problem = [], ""
        except (SetupError, TimeoutError) as error:
            problem = (
                f"usage cannot be saved, and waits in the router: {str(error) or 'the supervisor does not answer'}"
            )
            if not self.problem:
                logger.warning("%s", problem)
            self.problem = problem

    def _note_marked(self, counted_before: list[int | None]) -> None:
        """Notes what is new in the first of the unmarked answers. A call that repeats another is new altogether."""
        for (tenant, model, usage, _), counted in zip(self._unmarked, counted_before, strict=False):
            if counted:
                further = max(0, usage.total_tokens - counted)
                self.note(tenant, 0, Usage(0, further, 0, further), model)
            else:
                self.note(tenant, 1, usage, model)
        del self._unmarked[: len(counted_before)]

    def _take_rows(self) -> list[UsageRow]:
        rows = [
            (hour, tenant_name(tenant), model, requests, prompt, cached, output)
            for (hour, tenant, model), (requests, prompt, cached, output) in self._unsent.items()
        ]
        self._unsent.clear()
        return rows
