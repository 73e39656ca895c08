"""kvbaton installs outside the checkout. The cluster in test_examples.py is served by that installation."""

import os
import subprocess

import pytest

from tests.support.checkout import UNSHADOWED, install

pytestmark = pytest.mark.slow


def test_a_wheel_and_git_install_the_same_files(repository, from_wheel, tmp_path):
    programs, files = from_wheel
    assert files == install(f"git+{repository.as_uri()}", tmp_path / "from-git")
    command = [programs / "python", "-c", "import router; print(router.__file__)"]
    found = subprocess.check_output(command, cwd=tmp_path, env=os.environ | UNSHADOWED, text=True)
    assert found.startswith(str(programs.parent))
