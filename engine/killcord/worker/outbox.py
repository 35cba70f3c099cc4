"""Carries updates from the worker thread to trio, without ever waiting for it."""

from contextlib import suppress

import trio

from killcord.worker.job import Job, Update


class Outbox:
    """Holds no more than the live jobs can generate, since every job has a token limit."""

    def __init__(self) -> None:
        self._trio = trio.lowlevel.current_trio_token()
        self._updates: list[tuple[Job, Update]] = []

    def add(self, job: Job, update: Update) -> None:
        self._updates.append((job, update))

    def send(self) -> None:
        """One wake-up for the whole step: on a small machine each takes time from a compute thread."""
        if self._updates:
            updates, self._updates = self._updates, []
            with suppress(trio.RunFinishedError):  # A hung step can outlive the program that began it.
                self._trio.run_sync_soon(_deliver, updates)


def _deliver(updates: list[tuple[Job, Update]]) -> None:
    for job, update in updates:
        job.on_update(job, update)
