"""The cache's blocks as files, read and written on threads of their own.

A file is a checksum, a header, the block's tokens and its data. Its name and its checksum both bind it to
the model and to the tokens, so one that is damaged, cut short or misplaced is a miss. docs/cache.md has more.
"""

import hashlib
import logging
import os
import re
import struct
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from killcord.cache.blocks import BLOCK, TOKEN_BYTES, Block, DiskNews
from killcord.values.errors import InvalidSettings

logger = logging.getLogger("killcord.cache")

_FORMAT = b"killcord blocks 1"
_HEADER = struct.Struct("<32s32sI?H")  # checksum, parent, start, whether a state, length of the tokens
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}-\d+\.kv(\w+\.tmp)?")  # Nothing else in the folder is touched.
_LEAST_BYTES = 2**16  # that a file counts for, which bounds their number
_MOST_UNWRITTEN = 2**28  # bytes
_ABANDONED_SECONDS = 600  # after which a temporary file is taken for one that a crash has left
_SURVEYS = 16  # while as much as the limit is written; they also count what other servers wrote


class DiskTier:
    def __init__(self, folder: Path, limit: int, identity: bytes) -> None:
        """Blocks while it reads what the folder has."""
        self.on_news: Callable[[], None] = lambda: None
        self.bytes_used = 0
        self._folder = folder
        self._limit = limit
        self._model = hashlib.sha256(_FORMAT + identity).digest()
        self._prefix = f"{self._model.hex()[:16]}-"
        self._news = deque[DiskNews]()
        self._unwritten: dict[bytes, bytes] = {}
        self._since_survey = 0
        self._has_failed = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._found = [block for path in self._survey() if (block := self._described(path))]
        except OSError as error:
            raise InvalidSettings(f"cache_dir {folder} cannot be used: {error.strerror}") from None
        self._reader, self._writer = (ThreadPoolExecutor(1, "killcord-disk") for _ in range(2))

    @property
    def is_behind(self) -> bool:
        return self._unwritten_bytes() > _MOST_UNWRITTEN

    def found(self) -> Iterable[Block]:
        found, self._found = self._found, []
        return found

    def news(self) -> Iterator[DiskNews]:
        while self._news:
            yield self._news.popleft()

    def write(self, block: Block, data: bytes) -> None:
        if self._unwritten_bytes() > 2 * _MOST_UNWRITTEN or len(data) > self._limit:
            self._news.append(DiskNews(block.key))
        else:
            self._unwritten[block.key] = data
            self._writer.submit(self._write, block, data)

    def read(self, block: Block) -> None:
        self._reader.submit(self._read, block)

    def touch(self, blocks: list[Block]) -> None:
        if blocks and not self.is_behind:
            self._writer.submit(self._stamp, {self._path(block): block for block in blocks})

    def delete(self, block: Block) -> None:
        self._writer.submit(self._delete, self._path(block))

    def close(self, seconds: float) -> None:
        """Waits so long for what is yet to be written."""
        with suppress(TimeoutError):
            self._writer.submit(int).result(max(0, seconds))
        self.on_news = lambda: None
        for threads in (self._reader, self._writer):
            threads.shutdown(cancel_futures=True)

    def _unwritten_bytes(self) -> int:
        return sum(map(len, list(self._unwritten.values())))

    def _path(self, block: Block) -> Path:
        return self._folder / f"{self._prefix}{block.key.hex()}-{block.start}.kv"

    def _head(self, block: Block, data: bytes) -> bytes:
        checksum = hashlib.sha256(self._model + block.key + block.start.to_bytes(4))
        checksum.update(data)
        fields = block.parent, block.start, block.is_state, len(block.tokens)
        return _HEADER.pack(checksum.digest(), *fields) + block.tokens

    def _described(self, path: Path) -> Block | None:
        with suppress(OSError, struct.error), path.open("rb") as file:
            _, parent, start, is_state, length = _HEADER.unpack(file.read(_HEADER.size))
            block = Block(parent, start, file.read(length), is_state, on_disk=True)
            block.size = os.fstat(file.fileno()).st_size - file.tell()
            if path == self._path(block) and start % BLOCK == 0 and length <= BLOCK * TOKEN_BYTES:
                return block
        return None

    def _read(self, block: Block) -> None:
        began, data = time.perf_counter(), self._unwritten.get(block.key)
        if data is None:
            with suppress(OSError, MemoryError), self._path(block).open("rb") as file:
                data = self._checked(file, block)
        if data is None:
            self._delete(self._path(block))
        self._tell(DiskNews(block.key, data, max(1e-9, time.perf_counter() - began)))

    def _checked(self, file: BinaryIO, block: Block) -> bytes | None:
        head, data = file.read(_HEADER.size + len(block.tokens)), file.read(block.size)
        return data if head == self._head(block, data) else None

    def _write(self, block: Block, data: bytes) -> None:
        path, temporary, size = self._path(block), None, max(len(data), _LEAST_BYTES)
        try:
            if self.bytes_used + size > self._limit or self._since_survey > self._limit / _SURVEYS:
                self._survey(keep_free=size)
            descriptor, temporary = tempfile.mkstemp(".tmp", path.name, self._folder)  # private to the user
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([self._head(block, data), data])
            self._stamp({Path(temporary): block})
            Path(temporary).replace(path)
            self.bytes_used += size
            self._since_survey += size
            self._has_failed = False
        except OSError as error:
            if temporary:
                self._delete(Path(temporary))
            if not self._has_failed:
                logger.warning("The cache cannot write to %s: %s.", self._folder, error.strerror)
            self._has_failed = True
            self._news.append(DiskNews(block.key))
        self._unwritten.pop(block.key, None)
        self.on_news()

    def _stamp(self, files: dict[Path, Block]) -> None:
        """A block seems the older the further in it lies, since it is of no use without those before it."""
        for path, block in files.items():
            try:
                os.utime(path, (used_at := time.time() - block.end / 1000, used_at))
            except FileNotFoundError:
                self._news.append(DiskNews(block.key))
            except OSError:
                pass  # It only goes sooner.

    def _survey(self, keep_free: int = 0) -> list[Path]:
        """Deletes the oldest files beyond the limit, of any model. Gives those of this one that stay."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = []
        for path in self._folder.iterdir():
            with suppress(OSError):
                if _OURS.fullmatch(path.name) and _is_mine(status := path.lstat()):
                    if path.suffix == ".tmp" and time.time() - status.st_ctime > _ABANDONED_SECONDS:
                        self._delete(path)
                    else:
                        files.append((status.st_mtime, max(status.st_size, _LEAST_BYTES), path))
        files.sort(reverse=True)
        used = sum(size for _, size, _ in files)
        # Some way below the limit, or every write would need a survey.
        most = self._limit - keep_free - (self._limit // _SURVEYS if used + keep_free > self._limit else 0)
        while files and used > most:
            _, size, path = files.pop()
            used -= size
            self._delete(path)
            if path.name.startswith(self._prefix) and path.suffix == ".kv":
                self._news.append(DiskNews(bytes.fromhex(path.name.split("-")[1])))
        self.bytes_used, self._since_survey = used, 0
        return [path for _, _, path in files if path.name.startswith(self._prefix)]

    def _delete(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()

    def _tell(self, news: DiskNews) -> None:
        self._news.append(news)
        self.on_news()


def _is_mine(status: os.stat_result) -> bool:
    """Another user could plant a file with a true checksum."""
    return not hasattr(os, "getuid") or status.st_uid == os.getuid()
