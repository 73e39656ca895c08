"""Regenerates kvbaton_core/stubs from proto/. With --check, fails instead if they are stale."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STUBS = ROOT / "kvbaton_core" / "stubs"


def generate() -> dict[str, str]:
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("proto/**/*.proto"))
    plugins = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "grpc_python")]
        outputs += [f"--{kind}_out=quiet:{out}" for kind in ("mypy", "mypy_grpc")]
        command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, *protos]
        subprocess.run(command, cwd=ROOT, env=os.environ | plugins, check=True)
        return {path.name: _relocate(path.read_text()) for path in Path(out).glob("kvbaton/v1/*")}


def _relocate(code: str) -> str:
    """protoc names the Python package after the proto package, but `kvbaton` sits above the code that needs stubs."""
    code = code.replace("from kvbaton.v1 import", "from kvbaton_core.stubs import")
    for proto in ROOT.glob("proto/**/*.proto"):
        code = code.replace(f"kvbaton.v1.{proto.stem}_pb2", f"kvbaton_core.stubs.{proto.stem}_pb2")
    return code


def main() -> None:
    fresh = generate()
    present = {path.name: path.read_text() for path in STUBS.glob("*_pb2*")}
    if "--check" in sys.argv:
        sys.exit(None if present == fresh else "The stubs are stale: run `make stubs`.")
    for name in present:
        (STUBS / name).unlink()
    for name, code in fresh.items():
        (STUBS / name).write_text(code)


if __name__ == "__main__":
    main()
