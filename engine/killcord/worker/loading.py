"""Runs a download or a load on a thread, which is told to stop when the caller is cancelled."""

import threading
from collections.abc import Callable
from typing import TypeVar

import trio

from killcord.progress import Progress, Report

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
    ended = threading.Event()
    lock = threading.Lock()
    loaded: list[_Result] = []
    abandoned = False

    def report(progress: Progress) -> None:
        if abandoned:
            raise _Abandoned
        if on_progress:
            on_progress(progress)

    def load() -> None:
        try:
            result = work(report)
            with lock:
                if abandoned:
                    discard(result)
                else:
                    loaded.append(result)
        finally:
            ended.set()

    try:
        await trio.to_thread.run_sync(load, abandon_on_cancel=True)
    except BaseException:
        with lock:
            abandoned = True
        for result in loaded:
            discard(result)
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(ended.wait, _TIDY_SECONDS)
        raise
    return loaded[0]
