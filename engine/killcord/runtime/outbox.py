"""Carries updates from the worker thread to trio, without ever waiting for it."""

import time
from contextlib import suppress

import trio

from killcord.backend.protocol import CROWD
from killcord.decoding.decoder import Decoded
from killcord.runtime.job import Delivery, Job, Update, is_last


class Outbox:
    """Holds no more than the live jobs can generate, since every job has a token limit."""

    def __init__(self, delivery_seconds: float) -> None:
        self._trio = trio.lowlevel.current_trio_token()
        self._delivery_seconds = delivery_seconds
        self._updates: list[Delivery] = []
        self._urgent = False
        self._sent_at = 0.0

    def add(self, job: Job, update: Update) -> None:
        self._updates.append(job.delivery(update))
        is_mid_stream = isinstance(update, Decoded) and job.sequence.generated > len(update.tokens)
        self._urgent |= not is_mid_stream or is_last(update)

    def add_failure(self, delivery: Delivery) -> None:
        """Of a choice that never became a job."""
        self._updates.append(delivery)
        self._urgent = True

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


def _deliver(updates: list[Delivery]) -> None:
    for delivery in updates:
        delivery.submission.on_update(delivery)
