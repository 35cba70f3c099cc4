"""Snapshots of a Hugging Face repo, kept in the cache that all Hugging Face tools share.

The hub's client runs in a child process, so that it can be stopped at any moment. In a thread it could not
be: hf_xet reports progress from threads of its own and stops only for a signal in the main thread, and a
stalled socket or a wait for another process's lock reports nothing at all.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name

from killcord.models.source import Source, visible_files
from killcord.values.errors import ModelError
from killcord.values.observer import Progress, Report

_REPORT_INTERVAL = 0.05
_EXIT_LIMIT = 3.0


def cached_snapshots(repo: str) -> Iterator[Source]:
    """The main branch as it was last seen, then its earlier states. Makes no network call."""
    storage = _storage(repo)
    refs = {ref.name: ref.read_text() for ref in storage.glob("refs/**/*") if ref.is_file()}
    main = refs.pop("main", None)
    folders = [
        folder
        for folder in storage.glob("snapshots/[!.]*")
        if folder.name == main or folder.name not in refs.values()
    ]
    for folder in sorted(folders, key=lambda it: (it.name == main, it.stat().st_mtime), reverse=True):
        yield Source(repo, folder, _known_files(repo, folder))


@contextmanager
def open_latest_snapshot(repo: str, report: Report) -> Iterator[Source]:
    with _open_downloader(repo, constants.HF_HUB_CACHE, report) as downloader:
        commit, files = downloader.list_files()
        yield Source(repo, _storage(repo) / "snapshots" / commit, files, partial(downloader.download, commit))


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=repo, repo_type="model")


def _known_files(repo: str, folder: Path) -> list[str]:
    """The hub's own listing shows what a partial download lacks, but not every tool stores one."""
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=folder.name)]
    except CachedRepoTreeNotFoundError:
        return visible_files(folder, folder.rglob("*"))


class _Downloader:
    """This side of the line protocol that `downloader_child` describes."""

    def __init__(self, requests: IO[bytes], replies: SimpleQueue[bytes], repo: str, report: Report) -> None:
        self._requests = requests
        self._replies = replies
        self._repo = repo
        self._report = report

    def list_files(self) -> tuple[str, list[str]]:
        """The commit at the head of the main branch, and its files."""
        commit, files = self._ask({}, f"Looking up {self._repo}")
        return commit, files

    def download(self, commit: str, name: str) -> None:
        self._ask({"commit": commit, "name": name}, f"Downloading {name}")

    def _ask(self, request: dict[str, str], activity: str) -> Any:
        with suppress(BrokenPipeError):  # The end of its replies will tell.
            self._requests.write(json.dumps(request).encode() + b"\n")
        progress = Progress(activity, 0, None)
        while True:
            self._report(progress)
            try:
                line = self._replies.get(timeout=_REPORT_INTERVAL)
            except Empty:
                continue
            if not line:
                raise ModelError(f"The download of {self._repo} ended unexpectedly. Try again.")
            match json.loads(line):
                case {"done": done, "total": total}:
                    progress = Progress(activity, done, total)
                case {"error": message}:
                    raise ModelError(message)
                case {"result": result}:
                    return result


@contextmanager
def _open_downloader(repo: str, cache: str, report: Report) -> Iterator[_Downloader]:
    """However the block is left, the child has ended and its partial file is gone."""
    script = Path(__file__).with_name("downloader_child.py")
    with subprocess.Popen(
        [sys.executable, "-P", script, repo, cache],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is the caller's to act on.
    ) as child:
        assert child.stdin and child.stdout
        replies: SimpleQueue[bytes] = SimpleQueue()
        reader = threading.Thread(target=_forward_lines, args=(child.stdout, replies), daemon=True)
        reader.start()
        try:
            yield _Downloader(child.stdin, replies, repo, report)
        finally:
            child.stdin.close()
            reader.join(_EXIT_LIMIT)
            child.kill()
            reader.join()


def _forward_lines(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    for line in stream:
        lines.put(line)
    lines.put(b"")
