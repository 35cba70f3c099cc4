"""Runs the hub's client in a child process, so that it can be stopped at any moment.

In a thread it could not be: hf_xet reports progress from threads of its own and stops only for a signal in
the main thread, and a stalled socket or a wait for another process's lock reports nothing at all.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from killcord.values.errors import ModelError
from killcord.values.observer import Progress, Report

_REPORT_INTERVAL = 0.05
_EXIT_LIMIT = 3.0


class Downloader:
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
def open_downloader(repo: str, cache: str, report: Report) -> Iterator[Downloader]:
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
            yield Downloader(child.stdin, replies, repo, report)
        finally:
            child.stdin.close()
            reader.join(_EXIT_LIMIT)
            child.kill()
            reader.join()


def _forward_lines(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    for line in stream:
        lines.put(line)
    lines.put(b"")
