"""Decides when a model with `idle_seconds` goes down to no workers, and when it comes back."""

import time

from kvbaton.cluster import Progress
from kvbaton.cluster.control.actions import Actions
from kvbaton.cluster.control.desired_state import DesiredPools
from kvbaton.cluster.control.processes import Processes
from kvbaton.cluster.release import Release


class Idling:
    """It only sets `DesiredPools.idle`. The pools' loop then stops or starts the workers."""

    def __init__(self, release: Release, processes: Processes, actions: Actions, note: Progress) -> None:
        self.is_waking = False
        """Whether workers are starting for a request, and so are not missing."""
        self._release = release
        self._processes = processes
        self._actions = actions
        self._note = note
        self._used_at = time.monotonic()

    def note_use(self, desired: DesiredPools) -> None:
        self._used_at = time.monotonic()
        if desired.idle:
            desired.idle, self.is_waking = False, True
            self._actions.save()
            self._note("A request has come, so the workers start again")

    def check(self, desired: DesiredPools, is_settled: bool) -> None:
        """Makes the model idle once its pools are settled, and every router has said for long enough that it is unused.

        A router's silence does not count, since it may be serving all the while.
        """
        settings = self._release.settings
        self.is_waking &= not is_settled
        if not is_settled:
            self._used_at = time.monotonic()
        heard_at = min((router.answered_at for router in self._processes.ready("router")), default=self._used_at)
        if desired.idle or not (seconds := settings.idle_seconds) or heard_at - self._used_at < seconds:
            return
        if self._actions.outdated("router"):  # it may date from before `idle_seconds`, and would wake nothing
            self._used_at = time.monotonic()
        elif weights_hash := self._actions.weights_hash(settings.model_id):
            desired.idle, desired.weights_hashes = True, {self._release.model_version: weights_hash}
            self._actions.save()
            self._note(f"No request has come for {seconds:g} s (idle_seconds), so the workers stop until one does")
