"""The names of one model's LoRA adapters, as a router learns them from the workers and the supervisor."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError

if TYPE_CHECKING:
    from router.workers.state import WorkerState


class AdapterNames:
    """Which weights each name stands for. The names outlive the workers, so that a restart loses none."""

    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}
        """The hash that new requests get, by name."""
        self._announced: list[tuple[str, str]] = []  # names with their hashes, in the order that they appeared
        self._expected: dict[str, str] | None = None
        self._by_spelling: dict[str, str] = {}

    def find(self, name: str) -> str:
        """Returns the adapter's own name for a client's spelling of it, or nothing if there is no such adapter."""
        return self._by_spelling.get(name.lower(), "")

    def current(self, asked: str, usable: list["WorkerState"]) -> tuple[str, str]:
        """Returns the name and the hash that a new request gets. Raises if no worker can run that."""
        if not (name := self.find(asked)):
            raise KvbatonError(StatusCode.NOT_FOUND, f"the adapter {asked} has been removed")
        if not self.holders(name, self.hashes[name], usable):
            raise KvbatonError(StatusCode.UNAVAILABLE, f"no worker that has the adapter {name} is ready")
        return name, self.hashes[name]

    def holders(self, name: str, adapter: str, usable: list["WorkerState"]) -> list["WorkerState"]:
        """Returns those of the workers that run the adapter with this hash. Raises if none will again."""
        holders = [worker for worker in usable if worker.record.runs_adapter(adapter)]
        if not holders and self.hashes.get(name) != adapter:
            message = f"the adapter {name} was removed or replaced before this answer was complete; ask again"
            raise KvbatonError(StatusCode.FAILED_PRECONDITION, message, reason="ADAPTER_CHANGED")
        return holders

    def expect(self, hashes: dict[str, str]) -> None:
        """Takes the supervisor's list, which covers the time in which no worker announces them."""
        self._expected = hashes
        self._update()

    def follow(self, workers: Collection["WorkerState"]) -> None:
        """Takes what the workers announce. While they differ over a name, it stands for the later hash."""
        heard = [each for each in workers if each.usable] or [each for each in workers if not each.model_mismatch]
        if not heard and self._expected is None:
            return
        now = dict.fromkeys(pair for worker in heard for pair in worker.record.adapters.items())
        if now or self._announced:
            self._announced = list(dict.fromkeys(pair for pair in self._announced if pair in now) | now)
            self._update()

    def _update(self) -> None:
        self.hashes = (self._expected or {}) | dict(self._announced)
        self._by_spelling = {spelling: name for name in self.hashes for spelling in spellings(name)}


def spellings(name: str) -> tuple[str, str]:
    """Returns a model's or an adapter's name in lower case, with and without the tag that Ollama's clients add."""
    plain = name.lower().removesuffix(":latest")
    return plain, f"{plain}:latest"
