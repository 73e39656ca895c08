"""The pool sizes and the active supervisor. They are stored in Ray's head, since Redis may come back empty."""

import json
from dataclasses import asdict, dataclass, field, fields, replace

from ray.experimental import internal_kv

from kvbaton.cluster.control.files_in_force import FilesInForce
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import Settings


@dataclass(slots=True)
class DesiredState:
    in_charge: str = ""
    """The name of the active supervisor."""
    pools: dict[Role, int] = field(default_factory=dict)
    roles_move: bool = False
    """Whether the supervisor may change the ratio, as opposed to the operator alone."""
    pools_in_settings: dict[Role, int] = field(default_factory=dict)
    """The sizes last deployed. A rollout undoes `kvbaton scale` only if it changes a field of the settings."""
    roles_move_in_settings: bool = False
    free_memory: dict[str, int] = field(default_factory=dict)
    """Each host's free bytes before any worker started."""
    scales: bool = False
    """Whether the supervisor may change the total. A release from before scaling ignores this field and the rest."""
    bounds_in_settings: list[int] = field(default_factory=list)
    without_room: dict[Role, int] = field(default_factory=dict)
    """The workers that scaling wants beyond `pools`. They are kept apart, since `pools` must fit for a rollout."""
    start_seconds: list[float] = field(default_factory=list)
    """How long the latest workers took from being wanted to being ready."""

    @property
    def wanted(self) -> dict[Role, int]:
        return {role: size + self.without_room.get(role, 0) for role, size in self.pools.items()}

    def deployed(self, settings: Settings) -> "DesiredState":
        """Returns the state after a rollout of these settings. A cluster that scales keeps the size that it has."""
        pools: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        bounds = list(settings.worker_bounds or ())
        moving = bool(settings.workers or bounds) and not settings.pool_difference()
        state = replace(self, pools_in_settings=pools, roles_move_in_settings=moving, bounds_in_settings=bounds)
        if state != self:
            state.pools = self._kept(settings, bounds[1]) if bounds and self.pools else dict(pools)
            state.roles_move, state.scales, state.without_room = moving, bool(bounds), {}
        if settings.pool_difference():  # `kvbaton scale --workers` may date from when the pools were alike
            state.roles_move = False
        return state

    def _kept(self, settings: Settings, most: int) -> dict[Role, int]:
        """Returns the present pools, cut down to `most` workers. Where none can move, the settings say which exist."""
        pools = dict(self.pools)
        if settings.pool_difference():
            pools = {role: max(size, 1) if role in settings.pools else 0 for role, size in pools.items()}
        while sum(pools.values()) > most:
            pools[max(pools, key=pools.__getitem__)] -= 1
        return pools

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
