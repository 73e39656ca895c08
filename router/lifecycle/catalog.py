"""A router's models, and which of them a request's `model` means."""

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, SetupError
from kvbaton_core.settings import Task
from router.errors import model_not_found, wrong_task
from router.lifecycle.served_model import ServedModel


class ModelCatalog:
    def __init__(self) -> None:
        self.models: list[ServedModel] = []
        self.missing: dict[str, str] = {}
        """Why the router lacks a model of the settings, by each spelling of its names."""
        self.missing_defaults: dict[Task, str] = {}
        """The same for the first model of a task, whose requests must not go to the next."""
        self._by_spelling: dict[str, ServedModel] = {}
        self._first_by_task: dict[Task, ServedModel] = {}

    @property
    def default(self) -> ServedModel:
        """The model for a request that names none: the first that generates, if any does."""
        return self._first_by_task.get("generate") or self.models[0]

    def add(self, model: ServedModel) -> None:
        if taken := model.spellings & self._by_spelling.keys():
            raise SetupError(f"two models are named {min(taken)}; give one of them another served_model_name")
        self.models.append(model)
        self._by_spelling |= dict.fromkeys(model.spellings, model)
        self._first_by_task.setdefault(model.task, model)

    def find(self, name: str, task: Task | None) -> ServedModel:
        if problem := self.missing.get(name.lower()) if name else self.missing_defaults.get(task or "generate"):
            raise KvbatonError(StatusCode.UNAVAILABLE, problem, reason="LOAD_FAILED")
        able = self._first_by_task.get(task or "generate")
        model = (self._by_spelling.get(name.lower()) or self._with_adapter(name)) if name else able or self.default
        if task and model.task != task:
            raise wrong_task(name or model.name, task, able.name if able else "")
        return model

    def _with_adapter(self, name: str) -> ServedModel:
        for model in self.models:
            if model.adapter_named(name):
                return model
        names = [model.name for model in self.models]
        raise model_not_found(name, names + [adapter for model in self.models for adapter in model.adapters])
