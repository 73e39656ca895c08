"""Someone with a checkout, who fills in the shipped files and runs `ray up`."""

import os
import re
import secrets
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

import grpc

from kvbaton_core.rpc.network import CHANNEL_OPTIONS
from kvbaton_core.rpc.secret import ADMIN_HEADER, derive
from kvbaton_core.stubs.admin_pb2 import PinRequest
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from tests.support import mock_hub
from tests.support.checkout import copy_checkout
from tests.support.programs import run_kvbaton


class Operator:
    def __init__(self, lab, head, workers):
        self.checkout = copy_checkout(lab.folder / "checkout")
        self.home = lab.folder / "laptop"
        self.home.mkdir()
        self.address = f"{head.address}:50051"
        self.transcript = ""
        self._head = head
        self._hosts = [head, *workers]
        self._serving = None  # the text of the settings that the cluster runs
        self._env = {"HOME": str(self.home), "TMPDIR": str(self.home), "RAY_AUTH_TOKEN": ""}
        self._env["RAY_USAGE_STATS_ENABLED"] = "0"
        # Ray shares SSH connections through sockets that are named for the cluster, and so would two labs' hosts.
        self.edit("deploy/cluster.yaml", "cluster_name: kvbaton", f"cluster_name: kvbaton-{secrets.token_hex(4)}")
        self.edit("deploy/cluster.yaml", "YOUR_HEAD_HOST", head.address)
        self.edit(
            "deploy/cluster.yaml", r"YOUR_FIRST_\w+, YOUR_SECOND_\w+", ", ".join(host.address for host in workers)
        )
        self.edit("deploy/cluster.yaml", "YOUR_USER", "root")
        self.edit("deploy/cluster.yaml", "~/.ssh/YOUR_KEY", str(lab.key))
        self.edit("deploy/settings.yaml", r"(?m)^model: \S+", f"model: {mock_hub.NAME}")
        self._settings = self.checkout / "deploy/settings.yaml"
        self._shipped_settings = self._settings.read_text()

    @property
    def secret(self):
        return (self.home / ".ray" / "auth_token").read_text().strip()

    @property
    def api_key(self):
        return (self._head.home / ".kvbaton" / "api-keys").read_text().strip()

    def edit(self, name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.checkout / name).read_text())
        assert count == 1, pattern
        (self.checkout / name).write_text(text)

    def name_head(self, head, workers):
        self.edit("deploy/cluster.yaml", r"(?m)^  head_ip: \S+", f"  head_ip: {head.address}")
        self.edit(
            "deploy/cluster.yaml", r"worker_ips: \[.*?]", f"worker_ips: [{', '.join(w.address for w in workers)}]"
        )
        self.address, self._head, self._hosts = f"{head.address}:50051", head, [head, *workers]

    def write_settings(self, changes):
        """Writes the shipped settings, with each pattern in `changes` replaced."""
        self._settings.write_text(self._shipped_settings)
        for pattern, replacement in changes.items():
            self.edit("deploy/settings.yaml", pattern, replacement)

    def ensure_down(self):
        """Leaves every host on, and no cluster serving."""
        for host in self._hosts:
            host.power_on()
        if self._serving:
            assert self.ray("down").returncode == 0

    def ensure_up(self, changes=None):
        """Leaves a cluster serving: any, or with `changes` given, one with just those and with all its hosts."""
        if self._serving and changes is None:
            return
        self.write_settings(changes or {})
        if self._serving != self._settings.read_text() or not all(host.is_on for host in self._hosts):
            self.ensure_down()
            assert self.ray("up").returncode == 0

    @contextmanager
    def pinned(self, placement, address=None, workers=()):
        """Holds one router to a placement mode, as `kvbaton sweep` does."""
        with grpc.insecure_channel(address or self.address, CHANNEL_OPTIONS) as channel:
            metadata = [(ADMIN_HEADER, derive(self.secret, "admin"))]
            call = AdminStub(channel).Pin(PinRequest(placement=placement, worker_ids=workers), metadata=metadata)
            next(call)
            yield
            assert not call.done()

    def reboot(self):
        """Which empties /tmp, where Ray keeps its record of the cluster."""
        (record,) = self.home.glob("ray/cluster-*.state")
        record.unlink()

    def ray(self, verb, *arguments):
        env = {name: value for name, value in (os.environ | self._env).items() if value}
        arguments += () if verb == "exec" else ("--yes",)
        done = subprocess.run(
            [Path(sys.executable).with_name("ray"), verb, "deploy/cluster.yaml", *arguments],
            cwd=self.checkout,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=800,
        )
        print(done.stdout)
        self.transcript += done.stdout
        if done.returncode == 0 and verb != "exec":
            self._serving = self._settings.read_text() if verb == "up" else None
        return done

    def kvbaton(self, *arguments, env=None):
        done = run_kvbaton(*arguments, "--address", self.address, env=self._env | (env or {}))
        self.transcript += done.stdout + done.stderr
        return done


def lend_packages(host, environment):
    """The hosts reach no package index. So pip finds this environment's packages installed, and adds the checkout."""
    folder = host.home / ".kvbaton" / "venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # nested .pth files are not read
    (folder / "bin" / "pip").touch(mode=0o755)
    variables = {"PIP_NO_INDEX": 1, "PIP_NO_BUILD_ISOLATION": 0, "PIP_ROOT_USER_ACTION": "ignore"} | environment
    (host.home / ".bashrc").write_text("".join(f"export {name}={value}\n" for name, value in variables.items()))
