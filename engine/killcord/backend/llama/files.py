"""Keeps a write to a model's files from reaching a step.

llama.cpp maps the weights, so a write would change them under it, and a truncation would end the process
with SIGBUS. A Linux read lease makes whoever opens the file for writing wait until we let go.
"""

import hashlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from killcord.backend.llama import machine
from killcord.backend.llama.native import tensor_sizes
from killcord.values.errors import EngineUnavailable, ModelError

logger = logging.getLogger("killcord.models")

_WATCH_SECONDS = 0.1
_SAMPLES, _SAMPLE_BYTES = 2048, 4096

if sys.platform == "linux":
    import fcntl

    def _lease(descriptor: int) -> bool:
        """Raises `BlockingIOError` if the file is open for writing."""
        try:
            # A lease's SIGIO would end the process. SIGURG is ignored, and with no owner it is not sent.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            raise
        except OSError:  # It is another user's file, or its file system has no leases.
            return False
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, 0)
        return True

    def _writer_waits(descriptor: int) -> bool:
        return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


class _Part:
    def __init__(self, path: Path, opened: ExitStack) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
            opened.callback(os.close, self.descriptor)
            self.leased = sys.platform == "linux" and _lease(self.descriptor)
        except BlockingIOError:
            raise ModelError(f"{path} is open for writing; try again once it is complete") from None
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        if self.leased:
            opened.callback(self._let_go)
        self.size, self._modified_at = self._stamp()

    def is_written(self) -> bool:
        try:
            waits = self.leased and _writer_waits(self.descriptor)
            return waits or self._stamp() != (self.size, self._modified_at)
        except OSError:  # On a network file system, another machine can take the file away.
            return True

    def samples(self) -> Iterator[bytes]:
        yield f"{self.size} {self._modified_at}".encode()
        with open(self.descriptor, "rb", buffering=0, closefd=False) as file:
            for start in range(0, self.size, max(_SAMPLE_BYTES, self.size // _SAMPLES)):
                file.seek(start)
                yield file.read(_SAMPLE_BYTES)

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def _let_go(self) -> None:
        """Closing is not enough while a forked process has the descriptor too."""
        with suppress(OSError):  # The system takes back a lease that was held for too long.
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class ModelFiles:
    """Once one is written to, the weights are not used again. Renaming or deleting one changes nothing."""

    def __init__(self, paths: list[Path]) -> None:
        self.first = paths[0]
        self.on_write: Callable[[], None] = lambda: None
        self._in_use = threading.Lock()
        self._written: _Part | None = None
        self._closing = threading.Event()
        with ExitStack() as opened:
            self._parts = [_Part(path, opened) for path in paths]
            self.descriptors = {part.path: part.descriptor for part in self._parts}
            self.size = sum(part.size for part in self._parts)
            leased = all(part.leased for part in self._parts)
            # A copy in memory is as safe as a lease, but shares nothing and cannot be paged out to the file.
            self.mapped = leased or self.size > machine.spare_memory(0) / 2
            self._exposed = self.mapped and not leased
            self._opened = opened.pop_all()
        if self._exposed:
            logger.warning(
                "%s can be neither leased nor held in memory, so overwriting it may crash this process. "
                "Replace it only by renaming.",
                self.first,
            )
        self._watcher = threading.Thread(target=self._watch, name="killcord-model-files", daemon=True)
        self._watcher.start()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around each use of the weights. A writer waits for its end."""
        with self._in_use:
            self.check(afresh=self._exposed)
            yield
            self.check(afresh=self._exposed)

    def check(self, *, afresh: bool) -> None:
        """Looking afresh gives up the GIL, which a step would then have to wait for."""
        if self._look() if afresh else self._written:
            raise EngineUnavailable(
                "the model's file was written to while in use, so it must be loaded again"
            )

    @cached_property
    def tensors(self) -> dict[str, int]:
        """Each one's bytes, by its name."""
        return {name: size for path in self.descriptors for name, size in tensor_sizes(path).items()}

    def fingerprint(self) -> bytes:
        """Hashing all would take minutes. Another file would need the same size, time and samples."""
        with self.unchanged():
            return hashlib.sha256(
                b"".join(sample for part in self._parts for sample in part.samples())
            ).digest()

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self.on_write = lambda: None  # or its owner, and the vocabulary, would wait for the garbage collector

    def _look(self) -> _Part | None:
        if not self._written and (written := next(filter(_Part.is_written, self._parts), None)):
            self._written = written
        return self._written

    def _watch(self) -> None:
        while not (self._closing.wait(_WATCH_SECONDS) or self._look()):
            pass
        if self._written:
            logger.warning("%s is being written to, so its loaded model is out of use.", self._written.path)
            self.on_write()
        with self._in_use:
            self._opened.close()
