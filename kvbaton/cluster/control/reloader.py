"""Watches the key, TLS and tenant files on the head, and sends each good change to every router.

It compares contents, and not times or inodes, so it does not matter how a file was replaced.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.exceptions import RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.control.files_in_force import FilesInForce
from kvbaton.cluster.control.processes import Process
from kvbaton.cluster.credentials.files import AccessFile, Setting, keyless_tenants_warning
from kvbaton.cluster.journal import explain
from kvbaton.cluster.release import Release
from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import Tasks, within

logger = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_READ_SECONDS = 5.0
_SEND_SECONDS = 2.0
_REMIND_SECONDS = 300
_MOST_BYTES = 16 << 20

_Snapshot = list[bytes | str]
"""For each path, its bytes or what is wrong with it."""


class Reloader:
    def __init__(self, release: Release, routers: Callable[[], list[Process]], note: Progress) -> None:
        self._settings = release.settings
        self._files = release.credentials.files
        self._deployed_from = release.credentials.host
        self._routers = routers
        self._note = note
        self._state = FilesInForce()
        self._file_problems: dict[str, str] = {}
        self._router_problems: list[str] = []
        self._warning = self._keyless_tenants({file.name: file.content for file in self._files})
        self._has_reloaded = False
        self._tasks = Tasks()
        self.has_met_old_routers = False
        """Whether it has files for routers of a release that does not reload."""

    @property
    def problems(self) -> list[str]:
        return [*self._file_problems.values(), *self._router_problems]

    @property
    def in_force(self) -> dict[str, Any]:
        """The arguments of a router's `reload`."""
        return {"revision": self._state.revision, "contents": dict(self._state.contents)}

    async def deploy(self) -> None:
        """Puts in force what the deploying command read, unless it is out of date, and decides what to watch."""
        self._state = state = FilesInForce.load(self._settings.cluster)
        for file in self._files:
            here = None
            with contextlib.suppress(SetupError, TimeoutError):
                here = await within(asyncio.to_thread(self._read, file), _READ_SECONDS)
            is_watched = here == file or (self._deployed_from == socket.gethostname() and file.is_regular)
            has_newer = is_watched and here not in (None, file) and state.watched.get(file.name)
            if not has_newer:
                state.contents[file.name] = file.content
            state.watched[file.name] = is_watched
            if not file.is_regular:
                self._note(f"Warning: {file.name} will not reload, since it is not a regular file")
            elif not is_watched:
                self._note(
                    f"Warning: {file.name} will not reload while Ray's head, {socket.gethostname()}, has no such "
                    "file with the same content; copy it there, or deploy again after each change"
                )
        state.save(self._settings.cluster)

    def start(self) -> None:
        """Carries on from what is stored. That may be newer than this release, which would bring revoked keys back."""
        self._state = FilesInForce.load(self._settings.cluster)
        self._file_problems.clear()
        for file in self._files:
            self._state.contents.setdefault(file.name, file.content)
            if file.is_regular:
                self._tasks.start(self._watch(file))
        if self._files:
            self._tasks.start(self._keep_routers_current())

    async def stop(self) -> None:
        await self._tasks.stop()

    def forget_other_files(self) -> None:
        """Drops the files of earlier releases, once there is no going back to them."""
        state, names = self._state, {file.name for file in self._files}
        for name in state.contents.keys() - names:
            del state.contents[name]
            state.watched.pop(name, None)
        state.save(self._settings.cluster)

    async def _watch(self, file: AccessFile) -> None:
        if not self._state.watched.get(file.name):
            await self._wait_for_a_copy(file)
        previous = accepted = None
        noted_at = time.monotonic()
        while True:
            snapshot = await self._in_thread(file, lambda: _snapshot(file))
            # A file is judged once it has stood still between two polls, since it may be in the middle of a write.
            if snapshot == previous and (snapshot != accepted or file.name in self._file_problems):
                try:
                    await self._reload(file, snapshot)
                    accepted = snapshot
                except SetupError as error:
                    self._report(file, str(error))
                except InterruptedError:
                    snapshot = []
                except Exception as error:  # the file must go on reloading; the message might quote a key
                    self._report(file, f"{file.name} met an unexpected {type(error).__name__}")
            if (problem := self._file_problems.get(file.name)) and time.monotonic() - noted_at > _REMIND_SECONDS:
                logger.warning("%s", problem)
                noted_at = time.monotonic()
            previous = snapshot
            await asyncio.sleep(_POLL_SECONDS)

    async def _wait_for_a_copy(self, file: AccessFile) -> None:
        """Returns once the head's file holds what is in force. Until then it may be an old one, with revoked keys."""
        previous = None
        while True:
            if (snapshot := await asyncio.to_thread(_snapshot, file)) != previous:
                with contextlib.suppress(SetupError):
                    if (await asyncio.to_thread(self._read, file)).content == self._state.contents[file.name]:
                        break
            previous = snapshot
            await asyncio.sleep(_POLL_SECONDS)
        self._state.watched[file.name] = True
        self._state.save(self._settings.cluster)
        self._note(f"Ray's head now has {file.name}, which reloads from there")

    async def _reload(self, file: AccessFile, snapshot: _Snapshot) -> None:
        old = self._state.contents[file.name]

        def read() -> tuple[Any, str]:
            new = self._read(file)
            if _snapshot(file) != snapshot:
                raise InterruptedError
            return new.content, "" if new.content == old else new.describe_change(old)

        content, change = await self._in_thread(file, read)
        had_problem = self._file_problems.pop(file.name, None)
        if change:
            self._state.contents[file.name], self._has_reloaded = content, True
            self._state.save(self._settings.cluster)
            self._note(f"Reloaded {file.name}: {change}")
            before, self._warning = self._warning, self._keyless_tenants(self._state.contents)
            if self._warning and self._warning != before:
                self._note(self._warning)
            await self._send()
        elif had_problem:
            self._note(f"Reloaded {file.name}: it is in order again, and unchanged")

    def _read(self, file: AccessFile) -> AccessFile:
        for path, found in zip(file.paths, _snapshot(file), strict=True):
            if isinstance(found, str):
                raise SetupError(f"cannot read {file.name if len(file.paths) == 1 else path}: {found}")
        return AccessFile.read(file.setting, *file.paths, keys=self._api_keys(self._state.contents))

    async def _in_thread(self, file: AccessFile, work: Callable[[], Any]) -> Any:
        """Returns the work's result. A read cannot be interrupted, so one that hangs is reported, and not repeated."""
        reading = asyncio.ensure_future(asyncio.to_thread(work))
        if not (await asyncio.wait([reading], timeout=_READ_SECONDS))[0]:
            self._report(file, f"reading {file.name} has taken over {_READ_SECONDS:g} s")
        return await reading

    def _report(self, file: AccessFile, reason: str) -> None:
        problem = (
            f"{file.setting} was not reloaded, and its last good content stays in force: {' '.join(reason.split())}"
        )
        if self._file_problems.get(file.name) != problem:
            self._file_problems[file.name] = problem
            self._note(f"Warning: {problem}")

    def _content(self, setting: Setting, contents: dict[str, Any]) -> dict[str, Any]:
        return next((contents.get(file.name, file.content) for file in self._files if file.setting == setting), {})

    def _api_keys(self, contents: dict[str, Any]) -> dict[str, str]:
        return self._settings.api_key | self._content("api_key_file", contents)

    def _keyless_tenants(self, contents: dict[str, Any]) -> str:
        return keyless_tenants_warning(self._content("tenant_file", contents), self._api_keys(contents))

    async def _keep_routers_current(self) -> None:
        while True:
            await self._send()
            await asyncio.sleep(_POLL_SECONDS / 4)

    async def _send(self) -> None:
        revision = self._state.revision
        old = [router for router in self._routers() if "revision" not in router.facts]
        self.has_met_old_routers |= bool(old)
        behind = [router for router in self._routers() if router.facts.get("revision", revision) < revision]
        self._router_problems = list(filter(None, await asyncio.gather(*map(self._send_to, behind))))
        if self._has_reloaded:
            self._router_problems += (
                f"the {router} cannot reload, and has its old keys until it is replaced" for router in old
            )

    async def _send_to(self, router: Process) -> str | None:
        """Returns a problem if the router does not confirm that it has what is in force."""
        try:
            router.facts["revision"] = await within(router.actor.reload.remote(**self.in_force), _SEND_SECONDS)
        except (RayTaskError, TimeoutError) as error:
            reason = explain(error) if isinstance(error, RayTaskError) else "it does not answer"
            return f"the {router} does not have the latest keys, certificate or policies: {reason}"
        except RayError:  # it has died, and its replacement starts with them
            pass
        return None


def _snapshot(file: AccessFile) -> _Snapshot:
    return list(map(_bytes_or_fault, file.paths))


def _bytes_or_fault(path: Path) -> bytes | str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            return f"it is over the limit of {_MOST_BYTES >> 20} MiB"
        return path.read_bytes() if path.is_file() else "it is not a regular file"
    except OSError as error:
        return str(error.strerror)
