"""Runs Ray's head as a node of its own, for the GCS, the autoscaler and the supervisor alone.

The head's workers and routers belong to an ordinary node on the same host, so this one can be killed at any time.
"""

import os
import signal
import sys
import threading
from typing import Any

from kvbaton.cluster import CONTROL_LABEL
from kvbaton.cluster.host import store
from kvbaton.cluster.host.membership import FOLDER, Membership
from kvbaton_core.rpc.network import join_address


def run_control_node(head: Membership) -> None:
    """Runs until one of Ray's processes dies, or this one's input closes. It must lead its process group."""
    os.environ["RAY_REDIS_ADDRESS"] = join_address(head.address, store.PORT)
    for name in ("RAY_OVERRIDE_RESOURCES", "RAY_OVERRIDE_LABELS"):  # a cloud's, which are for the ordinary node
        os.environ.pop(name, None)
    from ray._private.node import Node
    from ray.scripts.scripts import start

    # Ray has no switch for these two servers, which have no work here.
    Node.start_api_server = Node.start_ray_client_server = lambda *_, **__: None  # type: ignore[method-assign, assignment]
    name_socket = Node._prepare_socket_file  # two nodes that start at once would both pick the first free name
    Node._prepare_socket_file = lambda node, path, default_prefix: name_socket(node, path, f"head_{default_prefix}")  # type: ignore[method-assign, assignment]
    _give_password(store.password())
    threading.Thread(target=_end_with_input, daemon=True).start()
    options = {
        "port": head.ray_port,
        "node-ip-address": head.address,
        "labels": f"{CONTROL_LABEL}=true",
        "num-cpus": 0,
        "num-gpus": 0,
        "object-store-memory": 100 << 20,
        "min-worker-port": 10002,
        "max-worker-port": 10099,
        "dashboard-agent-listen-port": 0,
        "include-dashboard": "false",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    start([*head.ray_arguments, "--head", "--block", "--disable-usage-stats", *flags])


def _give_password(password: str) -> None:
    """Gets Redis's password to the two parts of Ray that need it. Ray's own flag puts it on command lines."""
    from ray._private import node, services

    flag_file = FOLDER / "gcs-flags"
    flag_file.write_text(f"--redis_password={password}\n")
    start_process, read_session = services.start_ray_process, node.get_session_key_from_storage  # type: ignore[attr-defined]

    def start_with_flags(command: list[str], kind: str, **options: Any) -> Any:
        return start_process(
            [*command, f"--flagfile={flag_file}"] if kind == "gcs_server" else command, kind, **options
        )

    def read_with_password(host: str, port: int, user: str, _: str, *rest: Any) -> Any:
        return read_session(host, port, user, password, *rest)

    services.start_ray_process = start_with_flags  # type: ignore[assignment]
    node.get_session_key_from_storage = read_with_password  # type: ignore[attr-defined]


def _end_with_input() -> None:
    """Kills the node when the agent goes, since nothing would then stop it if it were cut off."""
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)
