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


def install(requirement, environment):
    """Returns the environment's folder of packages."""
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", requirement], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    return packages


def contents(packages):
    files = [path for path in packages.rglob("*") if path.is_file() and path.name not in ("RECORD", "direct_url.json")]
    return {path.relative_to(packages): path.read_bytes() for path in files}


def test_a_wheel_and_git_install_the_same_files_and_those_serve(repository, tiny_model, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, repository], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    environment = tmp_path / "from-wheel"
    packages = install(wheel, environment)
    assert contents(packages) == contents(install(f"git+{repository.as_uri()}", tmp_path / "from-git"))

    python, kvbaton = environment / "bin" / "python", environment / "bin" / "kvbaton"
    # The dependencies are borrowed. The hook that points at the checkout is not: nested .pth files are not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    location = subprocess.check_output([python, "-c", "import router; print(router.__file__)"], cwd=tmp_path, text=True)
    assert location.startswith(str(packages))

    with Served(tiny_model, command=[kvbaton], cwd=tmp_path, placement="split") as served:
        suggested = served.wait_for(r"another terminal:\n +(.+)\n")[1]
        chat = subprocess.run(f"{suggested} --max-tokens 4", shell=True, input=b"", capture_output=True, check=True)
    assert suggested.startswith(str(kvbaton))
    assert b"| transfer " in chat.stderr
