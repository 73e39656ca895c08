"""A copy of the checkout that a test may change or install."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
UNSHADOWED = {"PYTHONPATH": ""}  # or a checkout on that path would be used in place of what is installed


def copy_checkout(target):
    """The files that git knows or would add, as they are now."""
    names = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.decode().splitlines()):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)
    return target


def install(requirement, environment):
    """Makes an environment with this one's dependencies, and returns the files that the requirement added to it."""
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", requirement], check=True, env=os.environ | UNSHADOWED)
    (packages,) = environment.glob("lib/*/site-packages")
    paths = [path for path in packages.rglob("*") if path.is_file() and path.name not in ("RECORD", "direct_url.json")]
    files = {path.relative_to(packages): path.read_bytes() for path in paths}
    # The hook that points at the checkout is not borrowed: nested .pth files are not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return files
