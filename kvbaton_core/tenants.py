"""What each tenant is allowed, as the operator's `tenant_file` says."""

from enum import StrEnum
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from kvbaton_core.errors import SetupError, describe
from kvbaton_core.text_files import read_text


class Priority(StrEnum):
    HIGH = "high"
    NORMAL = "normal"
    BACKGROUND = "background"


class TenantPolicy(BaseModel):
    """One tenant's limits over all routers, and its share of a busy cluster. None is no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    concurrent_requests: PositiveInt | None = None
    weight: float = Field(1, ge=0.001, le=1000)
    max_priority: Priority = Priority.NORMAL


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
        except yaml.YAMLError as error:
            raise SetupError(f"tenant_file {path} is not YAML: {error}") from None
        except ValidationError as error:
            raise SetupError(f"tenant_file {path}: {describe(error)}") from None


class Tenants:
    """The policies in force on a router."""

    def __init__(self) -> None:
        self.use(TenantFile())

    def use(self, file: TenantFile) -> None:
        self._default = file.default
        self._policies = {
            f"group {name}": file.default.model_copy(update=own.model_dump(exclude_unset=True))
            for name, own in file.tenants.items()
        }

    def policy(self, tenant: str) -> TenantPolicy:
        """Returns the policy of a tenant, named as `router.api.auth.tenant_of` does."""
        return self._policies.get(tenant, self._default)
