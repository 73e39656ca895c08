"""A host's record of the cluster that it belongs to. Only `ray up` and Ray's autoscaler change it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from kvbaton_core.errors import SetupError

ROOT = Path.home() / ".kvbaton"
FOLDER = ROOT / "state"
"""The folder of the membership and of this host's copy of Ray's state. Leaving the cluster removes it."""
_FILE = FOLDER / "membership.json"
_LEFT_FILE = ROOT / "left.json"  # host.sh moves it there


@dataclass(frozen=True, slots=True)
class Membership:
    address: str
    """This host's own address."""
    head: str
    ray_port: int
    hosts: list[str] = field(default_factory=list)
    """The hosts that keep a copy of the state, the head included. A cloud, where hosts come and go, has none."""
    term: int = 0
    """A number that rises each time that `ray up` names a head. Only the head's own record has it."""
    ray_arguments: list[str] = field(default_factory=list)
    """What the cluster file adds to `ray start --head`."""
    version: int = 1

    @classmethod
    def load(cls) -> Self:
        return cls.parse(_FILE.read_bytes())

    @classmethod
    def find(cls, left: bool = False) -> Self | None:
        """Returns this host's membership, or the last one that it has left, or None."""
        path = _LEFT_FILE if left else _FILE
        return cls.parse(path.read_bytes()) if path.exists() else None

    @classmethod
    def parse(cls, text: bytes) -> Self:
        return cls(**json.loads(text))

    def save(self) -> None:
        FOLDER.mkdir(mode=0o700, exist_ok=True)
        _FILE.write_text(self.as_json())

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def is_head(self) -> bool:
        return self.address == self.head

    @property
    def others(self) -> list[str]:
        return [host for host in self.hosts if host != self.address]

    @property
    def replicas_needed(self) -> int:
        """How many other hosts must follow the head for it to be in charge: with itself, at least half of all."""
        return len(self.others) // 2

    def check_successor(self, hosts: list[str]) -> None:
        """Raises if this head could stay in charge of the hosts that a new cluster file leaves out.

        Of two hosts either is enough, so the operator's word that the head is gone has to do.
        """
        left_out = [host for host in self.hosts if host not in hosts]
        if self.head in left_out and len(left_out) > max(1, self.replicas_needed):
            raise SetupError(
                f"the cluster file leaves out {', '.join(left_out)}, which are enough of the {len(self.hosts)} running "
                f"hosts for {self.head} to be their head still; list more of them, or run `ray down` to start afresh"
            )
