"""Runs work whose cost a client chooses: off trio's thread, for a bounded time, and only while wanted."""

import ctypes
import gc
import math
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

import trio
from outcome import Outcome, capture

from killcord.values.errors import InvalidRequest

_Result = TypeVar("_Result")

INLINE_SIZE = 2000  # about a millisecond of work, which is not worth a thread
# Work waits only for other work of about its own size: the largest size, the threads and their niceness.
_LANES = ((2**15, 2, 0), (2**19, 2, 5), (2**22, 1, 10), (math.inf, 1, 10))
_RETRY_SECONDS = 0.02
_BASE_SECONDS = 10
_SECONDS_A_CHARACTER = 1e-5  # about ten times what the slowest tokenizer takes


class Offloader:
    """Cancelling `run` stops its work wherever that is, as Ctrl-C would. So the work must only compute: it
    may hold no lock, and leave nothing half-changed that others use."""

    def __init__(self) -> None:
        self._lanes = [(most, trio.CapacityLimiter(threads), nice) for most, threads, nice in _LANES]

    async def run(self, size: int, work: Callable[[], _Result]) -> _Result:
        """`size` is about the characters of text that `work` goes through. It has ended when this returns."""
        if size <= INLINE_SIZE:
            await trio.lowlevel.checkpoint()
            return work()
        seconds = _BASE_SECONDS + _SECONDS_A_CHARACTER * size
        _, lane, niceness = next(lane for lane in self._lanes if size <= lane[0])
        async with lane:
            with trio.move_on_after(seconds):
                return await _StoppableCall(work).run(niceness)
        raise InvalidRequest(f"preparing this request takes over {seconds:.0f} s, the limit for its size")


@trio.lowlevel.enable_ki_protection
async def to_the_end(tidy_up: Callable[[], Awaitable[object]]) -> None:
    """A shield alone lets Ctrl-C through. After one, `tidy_up` is called again, and then it is raised."""
    with trio.CancelScope(shield=True):
        try:
            await tidy_up()
        except KeyboardInterrupt:
            await tidy_up()
            raise


class _Stopped(BaseException):
    """No `except Exception` in the work may take it for a failure."""


class _StoppableCall(Generic[_Result]):
    def __init__(self, work: Callable[[], _Result]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._thread: int | None = None  # while the work runs
        self._stopped = False

    @trio.lowlevel.enable_ki_protection
    async def run(self, niceness: int) -> _Result:
        token, ended = trio.lowlevel.current_trio_token(), trio.Event()
        outcomes: list[Outcome[_Result]] = []

        def in_thread() -> None:
            if sys.platform == "linux":  # where it concerns this thread alone
                with suppress(OSError):  # A sandbox may forbid it.
                    os.nice(niceness)
            outcomes.append(capture(self._call))
            token.run_sync_soon(ended.set)

        async def stop() -> None:
            while not ended.is_set():
                self._interrupt()
                with trio.move_on_after(_RETRY_SECONDS):
                    await ended.wait()

        threading.Thread(target=in_thread, name="killcord-offloaded", daemon=True).start()
        try:
            await ended.wait()
        except BaseException:
            await to_the_end(stop)
            outcomes.clear()
            raise
        return outcomes.pop().unwrap()

    def _call(self) -> _Result:
        try:
            with self._lock:
                if self._stopped:
                    raise _Stopped
                self._thread = threading.get_ident()
            return self._work()
        finally:
            # An exception that is on its way must land by here.
            with self._lock:
                self._thread = None

    def _interrupt(self) -> None:
        with self._lock:
            self._stopped = True
            if self._thread is not None and _is_at_work(self._thread):
                thread, exception = ctypes.c_ulong(self._thread), ctypes.py_object(_Stopped)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, exception)


def _is_at_work(thread: int) -> bool:
    """Not while the garbage collector has it run a finalizer, which is somebody else's."""
    callbacks = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread]):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code.co_name == "__del__" or "weakref" in module or code in callbacks:
            return False
        if code is _StoppableCall._call.__code__:
            return True
    return False
