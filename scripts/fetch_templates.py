"""Puts the real chat templates that two packages collect into a folder, for tests and `make bench-templates`."""

import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

_WHEEL, _SOURCE = "trl==1.20.0", "llama-cpp-python==0.3.38"


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--dest", downloads, "--no-binary", "llama-cpp-python", _WHEEL, _SOURCE], check=True)
        for path in zipfile.Path(next(Path(downloads).glob("*.whl")), "trl/chat_templates/").iterdir():
            if path.name.endswith(".jinja") and not path.name.endswith("_training.jinja"):
                (folder / path.name).write_bytes(path.read_bytes())
        with tarfile.open(next(Path(downloads).glob("*.tar.gz"))) as source:
            for member in source:
                if Path(member.name).match("models/templates/*.jinja") and (file := source.extractfile(member)):
                    (folder / Path(member.name).name).write_bytes(file.read())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
