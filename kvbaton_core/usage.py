"""What each tenant has used, by the hour, and the SQLite file that keeps it."""

import asyncio
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from kvbaton_core.errors import SetupError

HOUR_SECONDS = 3600
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")

UsageRow = tuple[int, str, str, int, int, int, int]
"""The start of a period in Unix time, the tenant, the model, and the `COUNTS`. Plain, since releases exchange it."""

_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"kvbU")
_BATCHES_KEPT_SECONDS = 90 * 24 * HOUR_SECONDS
_TABLES = (
    """CREATE TABLE usage (
        hour INTEGER, tenant TEXT, model TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
        PRIMARY KEY (hour, tenant, model)
    ) WITHOUT ROWID""",
    "CREATE TABLE last_batches (writer TEXT PRIMARY KEY, number INTEGER, added_at INTEGER)",
)
_ADD_ROW = f"""INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (hour, tenant, model)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)}"""
_READ_ROWS = f"""SELECT hour - hour % :period AS start, tenant, model, {", ".join(f"sum({name})" for name in COUNTS)}
    FROM usage WHERE hour >= :since AND hour < :until GROUP BY start, tenant, model ORDER BY start, tenant, model"""


class UsageStore(Protocol):
    """Both methods raise `SetupError` if the store cannot be used now."""

    async def add(self, writer: str, number: int, rows: list[UsageRow]) -> None:
        """Adds the rows, unless that writer's batch of that number is in already. So sending it again is safe."""

    async def read(self, since: int, until: int, period_seconds: int) -> list[UsageRow]:
        """Returns the hours that start from `since` and before `until`, summed by period, in order."""


def usage_path(usage_file: str | None, cluster: str) -> Path:
    """Returns the file that the setting names, or the usual one. Clusters with a random name share theirs."""
    if usage_file:
        return Path(os.path.expanduser(usage_file)).absolute()  # noqa: PTH111 - Path's raises for an unknown user
    name = "local" if re.fullmatch("local-[0-9a-f]{8}", cluster) else cluster
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "kvbaton" / f"usage-{name}.sqlite"


class UsageFile:
    """A `UsageStore` that several processes may share. It is opened for each call, so it may be moved or restored."""

    def __init__(self, path: Path) -> None:
        self.path = path

    async def add(self, writer: str, number: int, rows: list[UsageRow]) -> None:
        await asyncio.to_thread(self._add, writer, number, rows)

    async def read(self, since: int, until: int, period_seconds: int) -> list[UsageRow]:
        return await asyncio.to_thread(self._read, since, until, period_seconds)

    def prepare(self) -> None:
        """Makes the file if it is missing, and raises `SetupError` unless it can be written."""
        with self._writing() as database:
            database.execute("DELETE FROM last_batches WHERE added_at < ?", [time.time() - _BATCHES_KEPT_SECONDS])
            database.execute(f"PRAGMA user_version = {_VERSION}")  # a write, even if nothing was deleted

    def _add(self, writer: str, number: int, rows: list[UsageRow]) -> None:
        with self._writing() as database:
            last = database.execute("SELECT number FROM last_batches WHERE writer = ?", [writer]).fetchone()
            if last is None or last[0] < number:
                database.execute("REPLACE INTO last_batches VALUES (?, ?, ?)", [writer, number, int(time.time())])
                database.executemany(_ADD_ROW, rows)

    def _read(self, since: int, until: int, period_seconds: int) -> list[UsageRow]:
        with self._explaining_errors():
            if not self.path.exists():
                return []
            with closing(sqlite3.connect(self.path)) as database:
                bounds = {"since": since, "until": until, "period": period_seconds}
                return database.execute(_READ_ROWS, bounds).fetchall() if self._has_tables(database) else []

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Yields the database in a transaction, which is on the disk once the block has ended."""
        with self._explaining_errors():
            if not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(mode=0o600)
            with closing(sqlite3.connect(self.path, isolation_level=None)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                if not self._has_tables(database):
                    marks = f"PRAGMA application_id = {_APPLICATION_ID}", f"PRAGMA user_version = {_VERSION}"
                    for statement in (*_TABLES, *marks):
                        database.execute(statement)
                yield database

    def _has_tables(self, database: sqlite3.Connection) -> bool:
        """Returns False for an empty database, and raises for another program's or a later release's."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = database.execute(query).fetchone()
        if tables and application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if version > _VERSION:
            raise sqlite3.DatabaseError(f"it has version {version}, and this kvbaton knows {_VERSION}")
        return bool(tables)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise SetupError(f"cannot use usage_file {self.path}: {getattr(error, 'strerror', error)}") from None
