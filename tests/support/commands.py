"""The `kvbaton` command inside the test's process, where it starts at once."""

import asyncio

from typer.testing import CliRunner

from kvbaton.cli import app


async def kvbaton(*arguments, at=None, status=0):
    """What it printed. It runs on a thread, since the cluster `at` may need this one. Its errors are raised."""
    words = [*map(str, arguments), *(["--address", at.record.grpc] if at else [])]
    done = await asyncio.to_thread(CliRunner().invoke, app, words, env={"COLUMNS": "120"}, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout
