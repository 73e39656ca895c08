"""Installed outside the checkout, kvbaton serves."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.checkout import copy_checkout
from tests.support.served import Served

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = copy_checkout(tmp_path_factory.mktemp("repository"))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_and_chat_from_an_installed_copy(repository, tiny_model, tmp_path, source):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, repository], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python, kvbaton = environment / "bin" / "python", environment / "bin" / "kvbaton"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement], check=True)
    # The dependencies are borrowed. The hook that points at the checkout is not: nested .pth files are not read.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    location = subprocess.check_output([python, "-c", "import router; print(router.__file__)"], cwd=tmp_path, text=True)
    assert location.startswith(str(packages))

    with Served(tiny_model, command=[kvbaton], cwd=tmp_path, placement="split") as served:
        suggested = served.wait_for(r"another terminal:\n +(.+)\n")[1]
        chat = subprocess.run(f"{suggested} --max-tokens 4", shell=True, input=b"", capture_output=True, check=True)
    assert suggested.startswith(str(kvbaton))
    assert b"| transfer " in chat.stderr
