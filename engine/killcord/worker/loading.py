"""Loads a backend on a thread, which is told to stop when the caller is cancelled."""

import threading

import trio

from killcord.backend.protocol import Backend, Loader
from killcord.progress import Progress
from killcord.settings import Settings

_TIDY_SECONDS = 1.0


class _Abandoned(BaseException):
    """Unwinds the loading thread; no `except Exception` on the way may take it for a failure."""


async def load_backend(loader: Loader, settings: Settings) -> Backend:
    """Cancellation waits only briefly for the thread to tidy up, since it may be stuck on the network."""
    ended = threading.Event()
    lock = threading.Lock()
    loaded: list[Backend] = []
    abandoned = False

    def report(progress: Progress) -> None:
        if abandoned:
            raise _Abandoned
        if settings.on_progress:
            settings.on_progress(progress)

    def load() -> None:
        try:
            backend = loader.load(settings, report)
            with lock:
                if abandoned:
                    backend.close()
                else:
                    loaded.append(backend)
        finally:
            ended.set()

    try:
        await trio.to_thread.run_sync(load, abandon_on_cancel=True)
    except BaseException:
        with lock:
            abandoned = True
        for backend in loaded:
            backend.close()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(ended.wait, _TIDY_SECONDS)
        raise
    return loaded[0]
