"""Standard output and error that never make a writer wait, whatever their reader does."""

import atexit
import io
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

_QUEUE_BYTES = 4 * 2**20  # some 20,000 requests' lines
_WRITE_BYTES = 2**16
_PATIENCE_SECONDS = 1.0  # at exit, with a reader that takes nothing


class Outlet(io.RawIOBase):
    """Queues lines for a thread that writes them. Those that do not fit, or fail, are dropped."""

    def __init__(self, descriptor: int, notice: Callable[[int], str]) -> None:
        self.name = descriptor
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._notice = notice
        self._queue = bytearray()
        self._unreported = 0
        self._changed = threading.Condition()
        # A daemon, since a write to a full pipe cannot be called off.
        threading.Thread(target=self._forward, name="killcord-output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._changed:
            if len(self._queue) + len(data) > _QUEUE_BYTES:
                self._drop(bytes(data))
            else:
                if not self._queue:  # Otherwise `drain` would take this for progress.
                    self._changed.notify_all()
                self._queue += data
        return len(data)

    def drain(self) -> None:
        """Waits for as long as the reader keeps taking."""
        with self._changed:
            while self._queue and self._changed.wait(_PATIENCE_SECONDS):
                pass

    def _forward(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                part = bytes(self._queue[:_WRITE_BYTES])
            written = self._write_some(part)
            with self._changed:
                del self._queue[: written or len(part)]
                if not written:
                    self._drop(part)
                elif self._unreported and len(self._queue) < _QUEUE_BYTES // 2:
                    self._queue += self._notice(self._unreported).encode()
                    self._unreported = 0
                self._changed.notify_all()

    def _write_some(self, part: bytes) -> int:
        while True:
            try:
                return os.write(self._descriptor, part)
            except BlockingIOError:  # Whoever shares the pipe may have made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                return 0

    def _drop(self, data: bytes) -> None:
        lines = data.count(b"\n")
        self.dropped_lines += lines
        self._unreported += lines


def unblock(notice: Callable[[int], str]) -> Callable[[], int]:
    """Replaces `sys.stdout` and `sys.stderr` for good. Returns a count of the lines dropped so far."""
    outlets: list[Outlet] = []

    def queued(stream: TextIO) -> TextIO:
        # One queue for one terminal, pipe or file keeps the order, as between a bar and the banner.
        outlet = next((one for one in outlets if os.path.sameopenfile(one.fileno(), stream.fileno())), None)
        if outlet is None:
            outlets.append(outlet := Outlet(stream.fileno(), notice))
            atexit.register(outlet.drain)  # which is after Python has printed its last error
        return io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)

    # Each is None in a process that was started without it.
    sys.stderr = sys.stderr and queued(sys.stderr)
    sys.stdout = sys.stdout and queued(sys.stdout)
    return lambda: sum(outlet.dropped_lines for outlet in outlets)
