"""Counts a router's open requests, and shares `max_requests` out among models, tenants and background work.

It bounds their images too, which a request holds until it ends, since any retry needs them.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from kvbaton_core.errors import KvbatonError
from router.errors import overloaded, router_full
from router.lifecycle.served_model import ServedModel

_MODEL_SHARE = 0.8  # of what the other models leave free
_BACKGROUND_SHARE = 0.5  # of the model's room
_TENANT_SHARE = 0.8  # of what other tenants leave free of that
_MOST_IMAGE_BYTES = 1 << 30

Share = tuple[ServedModel, str, bool]
"""A model, a tenant, and whether the requests are background."""


class OpenRequests:
    """Tenants' shares are within each model's, so that one who waits for a slow model can still use the rest."""

    def __init__(self, limit: Callable[[], int], models: Sequence[ServedModel]) -> None:
        self.count = 0
        self._limit = limit
        self._models = models
        self._counts: Counter[Share] = Counter()
        self._image_bytes: Counter[Share] = Counter()

    def add(self, share: Share, change: int, image_bytes: int) -> None:
        self.count += change
        share[0].active_requests += change
        self._counts[share] += change
        if image_bytes:
            self._image_bytes[share] += change * image_bytes

    def over_limit(self) -> KvbatonError | None:
        if self.count >= (limit := self._limit()):
            return router_full(f"the router is at its limit of {limit} open requests")
        return None

    def over_model_share(self, model: ServedModel) -> KvbatonError | None:
        if (count := model.active_requests) >= self._room_for(model) > 0:
            return router_full(f"{model.name} has {count} requests open, which is its share of max_requests")
        return None

    def over_share(self, share: Share) -> KvbatonError | None:
        model, tenant, background = share
        if not (tenant or background):
            return None
        limit = self._room_for(model) * (_BACKGROUND_SHARE if background else 1)
        own, reason = self._counts[share], "BACKGROUND_FULL" if background else "ROUTER_FULL"
        if model.active_requests >= limit:
            return router_full("background requests must wait while half of max_requests are open", reason)
        if tenant and own >= _TENANT_SHARE * (limit - (model.active_requests - own)):
            return router_full(f"this API key has {own} requests open, which is its share of max_requests", reason)
        return None

    def over_image_share(self, share: Share) -> KvbatonError | None:
        own = self._image_bytes[share]
        if own >= _TENANT_SHARE * (_MOST_IMAGE_BYTES - (self._image_bytes.total() - own)):
            limit = f"the router's limit of {_MOST_IMAGE_BYTES >> 20} MiB"
            return overloaded(f"the images of open requests leave this one no room within {limit}")
        return None

    def _room_for(self, model: ServedModel) -> int:
        """Returns how many requests a model may have open. One of several leaves room for the others."""
        left = self._limit() - (self.count - model.active_requests)
        return left if len(self._models) == 1 or left <= 1 else int(_MODEL_SHARE * left)
