"""Log lines cannot be forged, their files are private and bounded, and a bad disk costs only lines."""

import fcntl
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvbaton_core.logs import LogSetup
from kvbaton_core.logs.formats import JsonFormatter, TextFormatter
from kvbaton_core.logs.handlers import BackgroundHandler, SharedFileHandler
from tests.support.waiting import soon

BREAKS = ["\n", "\r", "\r\n", "\x0b", "\x85", "\u2028", "\x1b[2K", "\u202e", "\udc80"]
_ACTOR = """
import faulthandler, logging, os, resource, subprocess, sys
from kvbaton_core.logs import LogSetup, flush_logs, start_logging
from kvbaton_core.logs.output import keep_output
setup = LogSetup("c", sys.argv[2], "json", sys.argv[1])
keep_output(setup, "w0")
start_logging(setup, "w0")
logging.getLogger("router.any").info("ours")
logging.getLogger("library").warning("theirs")
logging.getLogger("kvbaton.access").info("request", extra={"fields": {"status": 200}})
flush_logs()
os.write(1, b":actor_name:Worker\\n\\x1b[33mfrom C \\xff\\x1b[0m\\n")
subprocess.run(["echo", "from a rank"])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()
os.abort()
"""


def record(message, exc_info=None, **fields):
    return logging.makeLogRecord({"msg": message, "levelname": "INFO", "exc_info": exc_info, "fields": fields})


def read_json(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def in_background(path):
    handler = BackgroundHandler(SharedFileHandler(path, 10**8, 1))
    handler.setFormatter(JsonFormatter("c", "r0"))
    return handler


@pytest.mark.parametrize("line_break", BREAKS)
def test_no_string_begins_a_line_or_passes_for_a_field(line_break):
    text = f'x" status=200{line_break}2030-01-01T00:00:00.000Z INFO c/r0 request'
    forged = record(text, (ValueError, ValueError(text), None), model=text, level="error", status=404)

    first, *traceback = TextFormatter("c", "r0").format(forged).splitlines()
    assert first.endswith(f" model={json.dumps(text)} level=error status=404")
    assert traceback and all(line.startswith("  | ") for line in traceback)
    assert all(line.isprintable() for line in (first, *traceback))

    assert (line := JsonFormatter("c", "r0").format(forged)).isprintable()
    assert json.loads(line).items() >= {"message": text, "model": text, "level": "info", "status": 404}.items()


def test_writers_that_come_and_go_share_private_files_of_a_bounded_size(tmp_path):
    folder = tmp_path / "state" / "logs"

    def write(writer):
        handler = SharedFileHandler(folder / "a.log", 1000, 3)
        for number in range(45):
            handler.emit(record(f"{writer:04}-{number:04}"))

    with ThreadPoolExecutor(8) as writers:
        list(writers.map(write, range(8)))
        assert len({line for path in folder.glob("a.log*") for line in path.read_text().splitlines()}) == 8 * 45
        list(writers.map(write, range(8, 40)))
    files = sorted(folder.glob("a.log*"))
    assert [(path.name, path.stat().st_size <= 1000) for path in files] == [
        (name, True) for name in ("a.log", "a.log.1", "a.log.2", "a.log.3")
    ]
    assert (folder.stat().st_mode & 0o777, {path.stat().st_mode & 0o777 for path in files}) == (0o700, {0o600})


def test_a_folder_that_hangs_costs_lines_which_are_counted(tmp_path):
    handler, sent = in_background(tmp_path / "a.log"), 25_000
    with (tmp_path / ".a.log.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(sent):  # it would never end if it waited
            handler.handle(record("line"))
        assert not (tmp_path / "a.log").exists()

    def accounted_for():
        messages = [line["message"] for line in read_json(tmp_path / "a.log")]
        lost = [int(message.split()[0]) for message in messages if message.endswith("lost: writing was too slow")]
        return lost and messages.count("line") + sum(lost) == sent

    handler.flush()
    soon(accounted_for)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_a_full_disk_costs_lines_which_are_counted(tmp_path, capfd):
    (path := tmp_path / "a.log").symlink_to("/dev/full")
    handler = in_background(path)
    for _ in range(3):
        handler.handle(record("lost"))
        handler.flush()
    path.unlink()
    handler.handle(record("kept"))
    messages = [line["message"] for line in soon(lambda: read_json(path))]
    assert messages == ["3 log lines were lost: [Errno 28] No space left on device", "kept"]
    assert capfd.readouterr().err.count("log lines are being lost") == 1


@pytest.mark.parametrize(("level", "own", "statuses"), [("info", ["ours"], [200]), ("error", [], [])])
def test_what_a_process_prints_up_to_its_crash_is_kept_at_any_level(tmp_path, level, own, statuses):
    done = subprocess.run([sys.executable, "-c", _ACTOR, tmp_path, level], capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"", b"")  # which the reader holds open until it has ended
    printed = ["printed: from C \\xff", "printed: from a rank", "printed: Fatal Python error: Aborted"]
    messages = [line["message"] for line in read_json(tmp_path / "kvbaton.log")]
    assert messages[: len(own) + 3] == own + printed
    assert [line["status"] for line in read_json(tmp_path / "access.log")] == statuses


def test_with_no_folder_to_write_to_records_and_output_stay_on_standard_error():
    command = [sys.executable, "-c", _ACTOR, "/dev/null/logs", "info"]
    errors = subprocess.run(command, capture_output=True, timeout=60).stderr.decode()
    assert ['"ours"' in errors, "Fatal Python error" in errors, '"request"' in errors] == [True, True, False]


def test_the_default_folder_is_the_users_state_folder(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/ann", "XDG_STATE_HOME": "relative"})
    assert LogSetup("c").path == Path("/home/ann/.local/state/kvbaton/logs")
    assert LogSetup("c", folder="~/logs").path == Path("/home/ann/logs")
    os.environ["XDG_STATE_HOME"] = "/var/lib"
    assert LogSetup("c").path == Path("/var/lib/kvbaton/logs")
