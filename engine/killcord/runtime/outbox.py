"""Carries updates from the worker thread to trio, without ever waiting for it."""

import time
from contextlib import suppress

import trio

from killcord.backend.protocol import CROWD
from killcord.decoding.decoder import Decoded
from killcord.runtime.job import Job, Update, is_last

_Stamped = tuple[Job, Update, float]


class Outbox:
    """Holds no more than the live jobs can generate, since every job has a token limit."""

    def __init__(self, delivery_seconds: float) -> None:
        self._trio = trio.lowlevel.current_trio_token()
        self._delivery_seconds = delivery_seconds
        self._updates: list[_Stamped] = []
        self._urgent = False
        self._sent_at = 0.0

    def add(self, job: Job, update: Update) -> None:
        self._updates.append((job, update, time.monotonic()))
        is_first = isinstance(update, Decoded) and job.sequence.generated == len(update.tokens)
        self._urgent |= is_first or is_last(update)

    def send_unless_next_step_fits(self, expected_seconds: float, jobs: int) -> None:
        """Tokens in mid-stream wait a little for company, and longest in a crowd. Each hand-over wakes trio
        and then the clients, and on a small machine all of them take their time from the compute threads."""
        patience = self._delivery_seconds / (1 if jobs >= CROWD else 2)
        if self._urgent or time.monotonic() + expected_seconds > self._sent_at + patience:
            self.send()

    def send(self) -> None:
        if self._updates:
            updates, self._updates = self._updates, []
            self._urgent, self._sent_at = False, time.monotonic()
            with suppress(trio.RunFinishedError):  # A hung step can outlive the program that began it.
                self._trio.run_sync_soon(_deliver, updates)


def _deliver(updates: list[_Stamped]) -> None:
    for job, update, made_at in updates:
        job.submission.on_update(job, update, made_at)
