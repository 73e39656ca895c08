"""Hosts on this machine, each with an SSH server, cron, and its own network, processes, name, home and /tmp.

They have no route to anything but each other and the test. `ray stop` kills by name, so it must never run outside one.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.programs import need_program

# From the range that is set aside for tests of networks. The second network is for KV.
_LAB = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))  # each test process has its own
NETWORKS = {"eth0": f"198.18.{71 + 2 * _LAB}", "kv0": f"198.18.{72 + 2 * _LAB}"}
OUTSIDE = f"{NETWORKS['eth0']}.254"
_PAM_KINDS = ("auth", "account", "session")


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def _bridge(interface):
    return f"kvb{_LAB}-{interface}"


class Lab(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.key = folder / "key"
        self.sshd = need_program("sshd", "/usr/sbin/sshd")
        self.cron = need_program("cron", "/usr/sbin/cron")
        for program in ("ip", "unshare", "nsenter", "rsync", "ssh"):
            need_program(program)

    def open(self):
        for key in (self.key, self.folder / "host-key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for interface in NETWORKS:
            delete = ["ip", "link", "delete", _bridge(interface)]
            subprocess.run(delete, stderr=subprocess.DEVNULL)  # from a run that was killed
            run("ip", "link", "add", _bridge(interface), "up", "type", "bridge")
            self.callback(run, *delete)
        run("ip", "address", "add", f"{OUTSIDE}/24", "dev", _bridge("eth0"))
        return self

    def add_host(self, number):
        host = Host(self, number)
        self.callback(host.power_off)
        host.power_on()
        return host


class Host:
    def __init__(self, lab, number):
        self.name, self.address = f"host{number}", f"{NETWORKS['eth0']}.{number}"
        self.home = lab.folder / self.name / "home"
        self.tmp = lab.folder / self.name / "tmp"
        self.crontabs = lab.folder / self.name / "crontabs"
        self._lab, self._number, self._process = lab, number, None
        for folder in (self.home, self.tmp):
            folder.mkdir(parents=True)

    @property
    def is_on(self):
        return self._process is not None and self._process.poll() is None

    def power_on(self):
        if self.is_on:
            return
        # It waits for its cables, and ends when the test's process does. Unlike sh, bash reaps orphans meanwhile.
        unshare = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen([*unshare, "bash", "-ec", self._boot_script()], stdin=subprocess.PIPE)
        while not (children := psutil.Process(self._process.pid).children()):
            assert self._process.poll() is None, "namespaces cannot be made here"
            time.sleep(0.01)
        self._init = children[0]
        for interface, network in NETWORKS.items():
            peer = ["peer", "name", interface, "netns", self._init.pid]
            run("ip", "link", "add", self._cable(interface), "up", "master", _bridge(interface), "type", "veth", *peer)
            self._ip("address", "add", f"{network}.{self._number}/24", "dev", interface)
            self._ip("link", "set", interface, "address", f"02:00:00:00:00:{self._number:02x}", "up")
        self._ip("link", "set", "lo", "up")
        self._process.stdin.write(b"boot\n")
        self._process.stdin.flush()
        while not self.listeners():
            assert self._process.poll() is None, f"{self.name} did not boot"
            time.sleep(0.02)

    def power_off(self):
        """The cables go first, so that no peer is told."""
        if self.is_on:
            for interface in NETWORKS:
                run("ip", "link", "delete", self._cable(interface))
            self._init.kill()
            self._process.communicate()

    def reboot(self):
        """After a power cut, and with Ray's files in /tmp gone."""
        self.power_off()
        shutil.rmtree(self.tmp / "ray")
        self.power_on()

    def cut_off(self):
        """Its packets vanish, and nothing tells it so."""
        for interface in NETWORKS:
            run("ip", "link", "set", self._cable(interface), "nomaster")

    def reconnect(self):
        for interface in NETWORKS:
            run("ip", "link", "set", self._cable(interface), "master", _bridge(interface))

    def processes(self):
        """Their command lines, but for the host's own."""
        lines = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.Error):
                if process.name() not in ("sshd", "ssh", "cron") and process.status() != psutil.STATUS_ZOMBIE:
                    lines.append(" ".join(process.cmdline()))
        return lines

    def listeners(self):
        """The ports that other hosts can reach, each with its process's name."""
        table = subprocess.check_output([*self._enter, "ss", "-Hltnp"], text=True)
        rows = [(*line.split()[3].rsplit(":", 1), line.split('"')[1]) for line in table.splitlines() if '"' in line]
        return {int(port): name for address, port, name in rows if "127.0.0." not in address}

    def bytes_received(self, interface):
        return psutil.net_io_counters(pernic=True)[self._cable(interface)].bytes_sent

    @property
    def _enter(self):
        return ["nsenter", "--net", "--target", str(self._init.pid)]

    def _ip(self, *arguments):
        run(*self._enter, "ip", *arguments)

    def _cable(self, interface):
        return f"{_bridge(interface)}-{self._number}"

    def _boot_script(self):
        lab, folder = self._lab, self.home.parent
        users = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
        (folder / "passwd").write_text("\n".join([f"root:x:0:0::{self.home}:/bin/bash", *users, ""]))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        options = {"HostKey": lab.folder / "host-key", "AuthorizedKeysFile": f"{lab.key}.pub", "StrictModes": "no"}
        options |= {"PidFile": "none", "UsePAM": "no", "PrintLastLog": "no", "PrintMotd": "no"}
        (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in options.items()))
        (folder / "crontab").touch()  # so that this machine's own jobs do not run
        (folder / "pam.d").mkdir(exist_ok=True)
        (folder / "pam.d/other").write_text("".join(f"{kind} required pam_permit.so\n" for kind in _PAM_KINDS))
        self.crontabs.mkdir(exist_ok=True)
        commands = [["hostname", self.name], ["mount", "--bind", self.crontabs, "/var/spool/cron/crontabs"]]
        commands += [["mount", "-t", "tmpfs", "empty", path] for path in ("/dev/shm", "/run", "/etc/cron.d")]
        commands += [["mkdir", "/run/sshd"]]
        own = ("passwd", "hosts", "resolv.conf", "crontab", "pam.d")
        commands += [["mount", "--bind", folder / name, f"/etc/{name}"] for name in own]
        for needed in (lab.folder, Path(sys.prefix), Path(sys.base_prefix)):  # its own /tmp would hide these
            if needed.is_relative_to("/tmp"):
                (inside := self.tmp / needed.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                commands.append(["mount", "--bind", needed, inside])
        commands += [["mount", "--rbind", self.tmp, "/tmp"], ["read", "_"]]
        commands += [["env", "-i", lab.cron], [lab.sshd, "-f", folder / "sshd_config"]]
        return "\n".join(shlex.join(map(os.fspath, command)) for command in commands) + "\nread _"
