"""The pool sizes and the active supervisor. They are stored in Ray's head, since Redis may come back empty."""

import json
from dataclasses import asdict, dataclass, field, fields

from ray.experimental import internal_kv

from kvbaton.cluster.control.files_in_force import FilesInForce
from kvbaton_core.registry.interface import Role


@dataclass(slots=True)
class DesiredState:
    in_charge: str = ""
    """The name of the active supervisor."""
    pools: dict[Role, int] = field(default_factory=dict)
    roles_move: bool = False
    """Whether the supervisor may change the ratio, as opposed to the operator alone."""
    pools_in_settings: dict[Role, int] = field(default_factory=dict)
    """The sizes last deployed. A rollout undoes `kvbaton scale` only if it changes this field or the next."""
    roles_move_in_settings: bool = False
    free_memory: dict[str, int] = field(default_factory=dict)
    """Each host's free bytes before any worker started."""

    @classmethod
    def load(cls, cluster: str) -> "DesiredState":
        stored = json.loads(internal_kv._internal_kv_get(_key(cluster)) or "{}")
        return cls(**{known.name: stored[known.name] for known in fields(cls) if known.name in stored})

    def save(self, cluster: str) -> None:
        internal_kv._internal_kv_put(_key(cluster), json.dumps(asdict(self)))

    @staticmethod
    def forget(cluster: str) -> None:
        internal_kv._internal_kv_del(_key(cluster))
        FilesInForce.forget(cluster)


def _key(cluster: str) -> str:
    return f"kvbaton:v1:{cluster}:charter"  # every release reads this key and these fields, so neither may change
