"""Keeps imported models: a folder for each source and quant, with one GGUF in it, named by its key."""

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.values.errors import ModelError
from killcord.values.observer import Progress, Report

_LOCK_POLL_INTERVAL = 0.05


def entry_path(checkpoint: HfCheckpoint, quant: str | None, version: int) -> Path:
    readable = re.sub(r"[^\w.-]", "_", Path(checkpoint.label).name, flags=re.ASCII)[:80]
    folder = cache_root() / "imports" / f"{readable}-{quant or 'original'}-{_digest(checkpoint.label)}"
    return folder / f"{_digest(version, checkpoint.fingerprint())}.gguf"


def build(entry: Path, write: Callable[[Path], None], report: Report) -> None:
    """Make `entry` exist, whole or not at all. Of several processes one writes and the others wait."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _locked(entry.with_name("lock"), report):
            if not entry.is_file():
                _replace_contents(entry, write)
    except OSError as error:
        raise ModelError(
            f"Cannot write the imported model to {entry.parent}: {error.strerror or error}. "
            "Fix that, or set KILLCORD_CACHE to another folder."
        ) from error


@contextmanager
def partial_file(entry: Path) -> Iterator[Path]:
    """A name beside `entry`, cleared at the end of the block or else by the next build."""
    partial = entry.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def _locked(path: Path, report: Report) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout  # Slow to import, and a cached model does without it.

    while True:
        try:
            return FileLock(path).acquire(timeout=_LOCK_POLL_INTERVAL)
        except Timeout:
            report(Progress("Waiting for another import of this model", 0, None))


def _replace_contents(entry: Path, write: Callable[[Path], None]) -> None:
    # Imports of earlier keys, and what a killed process left. They go first to make room.
    for stale in [*entry.parent.glob("*.gguf"), *entry.parent.glob("*.partial")]:
        stale.unlink()
    with partial_file(entry) as partial:
        write(partial)
        with partial.open("r+b") as file:
            os.fsync(file)  # Or a power cut could leave the final name on missing data.
        partial.replace(entry)


def cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("KILLCORD_CACHE") or Path(user_cache, "killcord")).expanduser().absolute()


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
