"""kvbaton as a user installs it: from a wheel, outside the checkout."""

import subprocess
import sys

import pytest

from tests.support.checkout import copy_checkout, install


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    copy = copy_checkout(tmp_path_factory.mktemp("repository"))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="session")
def from_wheel(repository, tmp_path_factory):
    """The environment's folder of programs, and its files as pip left them."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, repository], check=True)
    (wheel,) = folder.glob("*.whl")
    return folder / "environment" / "bin", install(wheel, folder / "environment")
