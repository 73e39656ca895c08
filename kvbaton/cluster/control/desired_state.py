"""Each model's pool sizes and the active supervisor, stored in Ray's head since Redis may come back empty."""

import itertools
import json
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ray.experimental import internal_kv

from kvbaton.cluster.control.files_in_force import FilesInForce
from kvbaton.cluster.release import Release
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import Settings

_OTHER_MODELS = "models_v1"


@dataclass(slots=True)
class DesiredPools:
    """One model's part of the desired state."""

    pools: dict[Role, int] = field(default_factory=dict)
    roles_move: bool = False
    """Whether the supervisor may change the ratio, as opposed to the operator alone."""
    pools_in_settings: dict[Role, int] = field(default_factory=dict)
    """The sizes last deployed. A rollout undoes `kvbaton scale` only if it changes a field of the settings."""
    roles_move_in_settings: bool = False
    scales: bool = False
    """Whether the supervisor may change the total. A release from before scaling ignores this field and the rest."""
    bounds_in_settings: list[int] = field(default_factory=list)
    without_room: dict[Role, int] = field(default_factory=dict)
    """The workers that scaling wants beyond `pools`. They are kept apart, since `pools` must fit for a rollout."""
    start_seconds: list[float] = field(default_factory=list)
    """How long the latest workers took from being wanted to being ready."""
    name: str = ""
    checkpoint: str = ""
    """The `model` setting. By this and the name, the next release knows the model again."""
    idle: bool = False
    """Whether its workers have stopped for lack of requests. `pools` are then the sizes to come back to."""
    weights_hashes: dict[str, str] = field(default_factory=dict)
    """The weights' hash by `Release.model_version`. A new router needs it, and an idle model has no worker to ask."""

    @property
    def running(self) -> dict[Role, int]:
        """The workers that there should be now."""
        return dict.fromkeys(self.pools, 0) if self.idle else self.pools

    @property
    def wanted(self) -> dict[Role, int]:
        return {role: size + self.without_room.get(role, 0) for role, size in self.pools.items()}

    def deployed(self, release: Release) -> "DesiredPools":
        """Returns the state after a rollout of this model. One that scales keeps the size that it has."""
        settings = release.settings
        pools: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        bounds = list(settings.worker_bounds or ())
        moving = bool(settings.workers or bounds) and not settings.pool_difference()
        state = replace(self, pools_in_settings=pools, roles_move_in_settings=moving, bounds_in_settings=bounds)
        if state != self:
            state.pools = self._kept(settings, bounds[1]) if bounds and self.pools else dict(pools)
            state.roles_move, state.scales, state.without_room = moving, bool(bounds), {}
        if settings.pool_difference():  # `kvbaton scale --workers` may date from when the pools were alike
            state.roles_move = False
        state.name, state.checkpoint = settings.names[0], settings.model or ""
        state.idle &= settings.loads_on_demand and release.model_version in state.weights_hashes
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
    def of(cls, stored: dict[str, Any]) -> "DesiredPools":
        return cls(**{known.name: stored[known.name] for known in fields(cls) if known.name in stored})


@dataclass(slots=True)
class DesiredState:
    """The model with the empty id is stored at the top level, where a release that has only one model reads it."""

    in_charge: str = ""
    """The name of the active supervisor."""
    free_memory: dict[str, int] = field(default_factory=dict)
    """Each host's free bytes before any worker started."""
    models: dict[str, DesiredPools] = field(default_factory=dict)
    """By `Settings.model_id`."""

    def deployed(self, release: Release) -> "DesiredState":
        """Returns the state after a rollout of this release."""
        models = {id_: self.models.get(id_, DesiredPools()).deployed(each) for id_, each in release.models.items()}
        return replace(self, models=models)

    def with_running_ids(self, settings: Settings) -> Settings:
        """Returns the settings with the ids that their models have in this cluster, and unused ones for the new.

        A model is known by its name, or else by its checkpoint, so a change of either keeps its pools.
        """
        if not self.models:
            return settings
        models, ids = settings.each_model, dict[int, str]()
        is_the_only_one = len(models) == len(self.models) == 1
        signs: list[Callable[[Settings, DesiredPools], bool]] = [
            lambda model, running: running.name == model.names[0],
            lambda model, running: running.checkpoint == model.model,
            lambda _, running: is_the_only_one or not running.name,  # an earlier release stores no name
        ]
        for is_same, (at, model), (id_, running) in itertools.product(signs, enumerate(models), self.models.items()):
            if at not in ids and id_ not in ids.values() and is_same(model, running):
                ids[at] = id_
        # A new id is random, since the workers of a model that was removed may still be finishing its answers.
        models = [model.with_model_id(ids.get(at, secrets.token_hex(4))) for at, model in enumerate(models)]
        return settings.model_copy(update={"models": models}) if settings.models else models[0]

    @classmethod
    def load(cls, cluster: str) -> "DesiredState":
        stored = json.loads(internal_kv._internal_kv_get(_key(cluster)) or "{}")
        models = ({"": stored} if stored.get("pools") else {}) | stored.get(_OTHER_MODELS, {})
        pools = {id_: DesiredPools.of(each) for id_, each in models.items()}
        return cls(stored.get("in_charge", ""), stored.get("free_memory", {}), pools)

    def save(self, cluster: str) -> None:
        stored = asdict(self)
        models = stored.pop("models")
        stored |= models.pop("", {})
        internal_kv._internal_kv_put(_key(cluster), json.dumps(stored | {_OTHER_MODELS: models}))

    @staticmethod
    def forget(cluster: str) -> None:
        internal_kv._internal_kv_del(_key(cluster))
        FilesInForce.forget(cluster)


def _key(cluster: str) -> str:
    return f"kvbaton:v1:{cluster}:charter"  # every release reads this key and these fields, so neither may change
