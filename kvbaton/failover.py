"""Takes a client's calls to a router that works, and resumes an answer whose router is lost."""

import asyncio
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from grpc import RpcError, StatusCode

from kvbaton.connection import Connection, never_connected, translate
from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.stubs import inference_pb2 as pb
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub

RESUME_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_POLL_SECONDS = 0.05  # how soon a pause ends at a cancel
# A router's own errors have a reason. With none, these are a lost connection or a server that stops.
_BREAKS = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
_RESETS = (StatusCode.INTERNAL, StatusCode.UNKNOWN)  # and in the middle of an answer, these are a proxy's doing


class Routers:
    """A client's channels, of which it uses one until that fails. Threads may share it."""

    def __init__(self, connection: Connection, open_channel: Callable[[str], Any], resume_seconds: float) -> None:
        if not resume_seconds >= 0:
            raise invalid(f"resume_seconds should be 0 or more (got {resume_seconds})", "resume_seconds")
        self.connection = connection
        self.resume_seconds = resume_seconds
        self.address = connection.addresses[0]
        """The one in use."""
        self.closed = False
        self._open_channel = open_channel
        self._channels: dict[str, Any] = {}
        self._lock = threading.Lock()

    def channel(self, address: str) -> Any:
        """Opens it on first use: an asyncio channel binds to the running loop, and a client may be made before that."""
        with self._lock:
            if self.closed:
                raise KvbatonError(StatusCode.CANCELLED, "the client is closed")
            if address not in self._channels:
                self._channels[address] = self._open_channel(address)
            return self._channels[address]

    def leave(self, address: str) -> str:
        """Returns the address after one that has failed, and uses it for new calls unless they have moved already."""
        addresses = self.connection.addresses
        following = addresses[(addresses.index(address) + 1) % len(addresses)]
        if self.address == address:
            self.address = following
        return following

    def ask(self, stub: Any, method: str, request: Any, timeout: float | None, as_operator: bool = False) -> Any:
        """Returns the reply of the first router that is available."""
        tries = _Tries(self, timeout, as_operator)
        while True:
            try:
                return tries.start(stub, method, request)
            except RpcError as error:
                tries.repeat_or_move_on(error)

    async def ask_async(
        self, stub: Any, method: str, request: Any, seconds: float | None, as_operator: bool = False
    ) -> Any:
        tries = _Tries(self, seconds, as_operator)
        while True:
            try:
                return await tries.start(stub, method, request)
            except RpcError as error:
                tries.repeat_or_move_on(error)

    def close(self) -> list[Any]:
        """Refuses further calls, and returns the channels for the caller to close."""
        with self._lock:
            self.closed, channels, self._channels = True, list(self._channels.values()), {}
        return channels


class _Tries:
    """One call's way through the addresses, under one deadline."""

    def __init__(self, routers: Routers, timeout: float | None, as_operator: bool = False) -> None:
        self.address = routers.address
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.failures = 0
        self._routers = routers
        self._was_cut = False
        self._metadata = routers.connection.status_metadata if as_operator else routers.connection.metadata

    def start(self, stub: Any, method: str, request: Any) -> Any:
        timeout = None if self.deadline == math.inf else max(0, self.deadline - time.monotonic())
        send = getattr(stub(self._routers.channel(self.address)), method)
        return send(request, timeout=timeout, metadata=self._metadata)

    def leave(self) -> None:
        self.address, self.failures = self._routers.leave(self.address), self.failures + 1

    def repeat_or_move_on(self, failed: RpcError) -> None:
        """Moves on, with one more try for a call that was cut: in a rollout, a new router has the same address."""
        error = translate(failed, self.address)
        if _is_break(failed, error, _BREAKS) and not self._was_cut:
            self.address, self._was_cut = self._routers.leave(self.address), True
        else:
            self.move_on(error)

    def move_on(self, error: KvbatonError) -> None:
        """Goes to the next address, or raises the error if no other router is left that might do better."""
        may_be_silent = error.code is StatusCode.DEADLINE_EXCEEDED and not error.reason
        if error.code is StatusCode.UNAVAILABLE or may_be_silent:
            self.leave()
        if error.code is not StatusCode.UNAVAILABLE or self.failures >= len(self._routers.connection.addresses):
            raise error from None


class ResumingCall:
    """An answer's chunks, from as many gRPC calls as that takes. A read returns None at the end, or once cancelled."""

    def __init__(self, routers: Routers, request: pb.ChatRequest | pb.GenerateRequest, timeout: float | None) -> None:
        self._call: Any = None
        self._routers = routers
        self._request = request
        self._tries = _Tries(routers, timeout)
        self._received = pb.Resume()
        self._has_chunks = self._is_complete = self._is_over = False
        self._failure: KvbatonError | None = None
        self._give_up_at: float | None = None  # set from a break until the next chunk
        self._retry_at = 0.0
        self._start()

    def cancel(self) -> None:
        self._is_over = True
        if call := self._call:
            call.cancel()

    def read(self) -> pb.Chunk | None:
        while not self._is_over:
            if pause := self._start_if_due():
                time.sleep(pause)
                continue
            try:
                if self._accept(message := next(self._call, None)):
                    return message
            except RpcError as error:
                self._recover(error)
        return None

    async def read_async(self) -> pb.Chunk | None:
        while not self._is_over:
            if pause := self._start_if_due():
                await asyncio.sleep(pause)
                continue
            try:
                message: pb.Chunk | None = await self._call.read() or None  # gRPC's EOF is false
                if self._accept(message):
                    return message
            except RpcError as error:
                self._recover(error)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                if not self._is_over:  # gRPC reports a cancelled call this way too, though this task goes on
                    raise KvbatonError(StatusCode.CANCELLED, "a read was cancelled, or the client closed") from None
        return None

    def _start_if_due(self) -> float:
        """Makes sure that there is a call to read, or returns how long to pause before asking again."""
        if self._failure:
            raise self._failure
        if self._call is None:
            if (left := self._retry_at - time.monotonic()) > 0 and not self._routers.closed:
                return min(left, _POLL_SECONDS)
            self._start()
        return 0

    def _start(self) -> None:
        if self._has_chunks:
            self._request.resume.CopyFrom(self._received)
        method = "Chat" if isinstance(self._request, pb.ChatRequest) else "Generate"
        self._call = self._tries.start(InferenceStub, method, self._request)
        if self._is_over:  # another thread has cancelled meanwhile
            self._call.cancel()

    def _accept(self, message: pb.Chunk | None) -> bool:
        """Notes what a read gave, and returns whether it is the answer's next chunk."""
        received = self._received
        if message is None:
            self._is_over = True
            return False
        if received.token and not message.resume_token:
            self._call.cancel()
            problem = f"the router at {self._tries.address} runs an earlier release, which cannot resume an answer"
            self._try_again(KvbatonError(StatusCode.UNAVAILABLE, problem))
            return False
        received.token = message.resume_token
        received.token_ids.extend(message.token_ids)
        received.choices.extend([message.choice] * len(message.token_ids))
        self._has_chunks, self._is_complete = True, message.HasField("usage")
        self._give_up_at, self._tries.failures = None, 0
        return True

    def _recover(self, failed: RpcError) -> None:
        """Arranges the next call after one has failed, or raises."""
        failed.__traceback__ = None  # it leads back here, and the cycle would keep a dropped stream running
        if self._is_over or self._is_complete:
            self._is_over = True
            return
        error = translate(failed, self._tries.address)
        is_break = _is_break(failed, error, _BREAKS + _RESETS if self._has_chunks else _BREAKS)
        if is_break and self._give_up_at is None and (self._received.token or not self._has_chunks):
            self._give_up_at, self._tries.failures = time.monotonic() + self._routers.resume_seconds, 0
        self._try_again(error, is_break)

    def _try_again(self, error: KvbatonError, is_break: bool = False) -> None:
        """Sets when and where the next call goes, or raises the error, as every later read then does."""
        self._failure, self._call, now, tries = error, None, time.monotonic(), self._tries
        if self._give_up_at is None:  # it has not been cut off, so it is not for the client to wait
            if self._has_chunks and not (self._received.token and self._routers.resume_seconds):
                raise error from None
            tries.move_on(error)
        elif is_break or error.code is StatusCode.UNAVAILABLE or error.retry_after_seconds:
            tries.leave()
            rounds, untried = divmod(tries.failures, len(self._routers.connection.addresses))
            backoff = min(_FIRST_PAUSE_SECONDS * 2 ** min(rounds, 10), _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)
            self._retry_at = min(now + (0 if untried else error.retry_after_seconds or backoff), tries.deadline)
            if self._retry_at >= self._give_up_at:
                raise error from None
        else:
            raise error from None
        self._failure = None


def _is_break(failed: RpcError, error: KvbatonError, codes: tuple[StatusCode, ...]) -> bool:
    """Returns whether a call was cut off after it had connected, and not refused by a router."""
    return error.code in codes and not error.reason and not never_connected(failed)
