"""A script in a child process, for work that a thread could not stop.

It reads one JSON request a line, and answers with any number of `{"done", "total"}`, then `{"result"}` or
`{"error"}`. The end of its input stops it, so it does not outlive its parent, even one that is killed.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from killcord.values.errors import ModelError
from killcord.values.observer import Progress, Report

_REPORT_INTERVAL = 0.05
_EXIT_LIMIT = 3.0


@dataclass(frozen=True)
class ChildScript:
    requests: IO[bytes]
    replies: SimpleQueue[bytes]
    job: str
    report: Report

    def ask(self, request: dict[str, str], activity: str) -> Any:
        with suppress(BrokenPipeError):  # The end of its replies will tell.
            self.requests.write(json.dumps(request).encode() + b"\n")
        progress = Progress(activity, 0, None)
        while True:
            self.report(progress)
            try:
                line = self.replies.get(timeout=_REPORT_INTERVAL)
            except Empty:
                continue
            if not line:
                raise ModelError(f"{self.job} ended unexpectedly. Try again.")
            match json.loads(line):
                case {"done": done, "total": total}:
                    progress = Progress(activity, done, total)
                case {"error": message}:
                    raise ModelError(message)
                case {"result": result}:
                    return result


@contextmanager
def open_child(script: Path, *arguments: str, job: str, report: Report) -> Iterator[ChildScript]:
    """However the block is left, the child has ended. `job` names its work at the start of a sentence."""
    with subprocess.Popen(
        [sys.executable, "-P", script, *arguments],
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
            yield ChildScript(child.stdin, replies, job, report)
        finally:
            child.stdin.close()
            reader.join(_EXIT_LIMIT)
            child.kill()
            reader.join()


def _forward_lines(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    for line in stream:
        lines.put(line)
    lines.put(b"")
