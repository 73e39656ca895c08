"""What each tenant is allowed, as the operator's `tenant_file` says."""

from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvbaton_core.errors import SetupError, describe
from kvbaton_core.jobs import Priority
from kvbaton_core.text_files import read_text

_Limit = Annotated[int, Field(gt=0, le=10**12)]
_KEY_DIGITS = 12
OPERATOR = "operator"
"""The tenant of calls that have the cluster secret and no key, such as `kvbaton profile` makes. It has no limits."""


class TenantPolicy(BaseModel):
    """One tenant's limits over all routers, and its share of a busy cluster. None is no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    concurrent_requests: _Limit | None = None
    weight: float = Field(1, ge=0.001, le=1000)
    max_priority: Priority = Priority.NORMAL

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrent_requests)

    def grant(self, asked: Priority | None) -> Priority:
        """Returns the priority that was asked for, or `max_priority` if that is lower."""
        return max(asked or Priority.NORMAL, self.max_priority, key=list(Priority).index)


class TenantFile(BaseModel):
    """A named tenant gets the `default`'s value for whatever its own entry leaves out."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: int = Field(1, ge=1, le=1)
    default: TenantPolicy = TenantPolicy()
    tenants: dict[str, TenantPolicy] = {}

    @classmethod
    def read(cls, path: Path) -> "TenantFile":
        try:
            return cls.model_validate(yaml.safe_load(read_text(path, "tenant_file")) or {})
        except ValidationError as error:
            raise SetupError(f"tenant_file {path}: {describe(error)}") from None
        except (yaml.YAMLError, ValueError) as error:  # a date that does not exist raises the second
            raise SetupError(f"tenant_file {path} is not YAML: {error}") from None


class Tenants:
    """The policies in force on a router."""

    def __init__(self) -> None:
        self.use(TenantFile())

    def use(self, file: TenantFile) -> None:
        self._default = file.default
        self._policies = {
            f"group {name}": file.default.model_copy(update=own.model_dump(exclude_unset=True))
            for name, own in file.tenants.items()
        } | {OPERATOR: TenantPolicy()}

    def policy(self, tenant: str) -> TenantPolicy:
        """Returns the policy of a tenant, named as `router.api.auth.tenant_of` does."""
        return self._policies.get(tenant, self._default)


def tenant_name(tenant: str) -> str:
    """Returns the name that logs and usage show. A key that is its own tenant goes by the start of its SHA-256."""
    kind, _, name = tenant.partition(" ")
    return f"key:{name[:_KEY_DIGITS]}" if kind == "key" else name or kind or "anonymous"
