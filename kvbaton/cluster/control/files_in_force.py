"""The last good content of each file that reloads. It is stored in Ray's head, and so outlives a supervisor."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ray.experimental import internal_kv


@dataclass(slots=True)
class FilesInForce:
    """Every release reads these fields, so none may change. Files go by `AccessFile.name`."""

    version: int = 1
    revision: int = 0
    """It rises with each change, so that a router can ignore a message that comes late."""
    contents: dict[str, Any] = field(default_factory=dict, repr=False)
    watched: dict[str, bool] = field(default_factory=dict)
    """Whether the head has the file. If not, only a deployment changes its content."""

    @classmethod
    def load(cls, cluster: str) -> "FilesInForce":
        stored = json.loads(internal_kv._internal_kv_get(_key(cluster)) or "{}")
        return cls(**{known.name: stored[known.name] for known in fields(cls) if known.name in stored})

    def save(self, cluster: str) -> None:
        self.revision += 1
        internal_kv._internal_kv_put(_key(cluster), json.dumps(asdict(self)))

    @staticmethod
    def forget(cluster: str) -> None:
        internal_kv._internal_kv_del(_key(cluster))


def _key(cluster: str) -> str:
    return f"kvbaton:v1:{cluster}:files"
