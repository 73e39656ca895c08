"""Starts again inside namespaces of its own, so that its firewall rules and mounts can reach nothing else."""

import argparse
import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile

parser = argparse.ArgumentParser("make chaos")
parser.add_argument("--requests", type=int, default=2000, help="a fault comes with each 50, or 5,000 in a soak")
parser.add_argument("--soak", action="store_true", help="use the default settings, and watch memory and usage")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--placement",
    choices=["auto", "split"],
    default="auto",
    help="auto also has moving roles, prefix fetches, two routers, and scale and drain during the faults",
)
parser.add_argument("--engine", choices=["builtin", "vllm"], default="builtin")
parser.add_argument("--transport", choices=["grpc", "ray", "nixl"], default="grpc")
parser.add_argument(
    "--tiers",
    action=argparse.BooleanOptionalAction,
    default=True,
    help="with host memory and a store, which is damaged, filled and stalled; without, prefixes are fetched instead",
)
parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()

if not options.inside:
    if lacking := [name for name in ("unshare", "ip", "nft", "redis-server") if not shutil.which(name)]:
        sys.exit(f"this needs Linux with util-linux, iproute2, nftables and Redis; not on PATH: {', '.join(lacking)}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVBATON_")}
    environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(16), "GRPC_VERBOSITY": "ERROR"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-m", "tests.chaos", "--inside", *sys.argv[1:]]
    os.execvpe("unshare", ["unshare", "--map-root-user", "--net", "--mount", *command], environment)

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("--inside is for a new network namespace only")
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

from tests.chaos.soak import run_soak  # noqa: E402 - they read the environment that was set above
from tests.chaos.storm import run_storm  # noqa: E402

with tempfile.TemporaryDirectory() as state:
    os.environ["XDG_STATE_HOME"] = state  # so that the user's own logs and usage are left alone
    sys.exit(0 if asyncio.run((run_soak if options.soak else run_storm)(options)) else 1)
