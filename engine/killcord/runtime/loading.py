"""Runs a download or a load on a thread, which is told to stop when the caller is cancelled."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio
from outcome import Outcome

from killcord.offloading import to_the_end
from killcord.values.observer import Progress, Report

_Result = TypeVar("_Result")
_TIDY_SECONDS = 1.0


class _Abandoned(BaseException):
    """Unwinds the loading thread; no `except Exception` on the way may take it for a failure."""


async def run_slow(
    work: Callable[[Report], _Result],
    on_progress: Report | None,
    discard: Callable[[_Result], None] = lambda _: None,
) -> _Result:
    """Cancellation waits only briefly for the thread to tidy up, since it may be stuck on the network."""
    await trio.lowlevel.checkpoint_if_cancelled()
    token, ended = trio.lowlevel.current_trio_token(), trio.Event()
    lock = threading.Lock()
    loaded: list[_Result] = []
    outcomes: list[Outcome[_Result]] = []
    abandoned = False

    def report(progress: Progress) -> None:
        if abandoned:
            raise _Abandoned
        if on_progress:
            on_progress(progress)

    def load() -> _Result:
        result = work(report)
        with lock:
            if abandoned:
                discard(result)
            else:
                loaded.append(result)
        return result

    def deliver(outcome: Outcome[_Result]) -> None:
        outcomes.append(outcome)
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(ended.set)

    async def tidied() -> None:
        with trio.move_on_after(_TIDY_SECONDS):
            await ended.wait()

    trio.lowlevel.start_thread_soon(load, deliver)
    try:
        await ended.wait()
    except BaseException:
        with lock:
            abandoned = True
        for result in loaded:
            discard(result)
        await to_the_end(tidied)
        raise
    return outcomes.pop().unwrap()
