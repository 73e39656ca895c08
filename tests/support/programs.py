"""Programs that tests run."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

KVBATON = str(Path(sys.executable).with_name("kvbaton"))


def missing(reason):
    """The test skips, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(*names):
    """The first that is on PATH."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        missing(f"{names[0]} is not installed")
    return found


def write_program(path, script):
    """Writes a shell script that stands in for a program."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def need_nixl():
    if not find_spec("nixl"):
        missing("NIXL is not installed")


def run_kvbaton(*arguments, stdin=b"", env=None, seconds=120):
    command = [KVBATON, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=seconds, env=os.environ | (env or {}))
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done
