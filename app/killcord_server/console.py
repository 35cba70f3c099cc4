"""What the command line shows while a model loads and once it is served."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Self

import rich.console
import rich.progress

from killcord import EngineInfo, Progress
from killcord_server import output

_FORMAT = "%(asctime)s %(levelname)s %(name)s %(message)s"


def start_logging(level: str) -> Callable[[], int]:
    """From here on no output blocks. Returns a count of the lines that were dropped for that."""
    dropped_lines = output.unblock(_notice_of_dropped)
    logging.basicConfig(format=_FORMAT, level=logging.WARNING)
    logging.getLogger("killcord").setLevel(level.upper())
    return dropped_lines


def _notice_of_dropped(lines: int) -> str:
    message = f"{lines} lines were dropped, since the output did not take them."
    record = logging.makeLogRecord({"name": "killcord", "levelname": "WARNING", "msg": message})
    return logging.Formatter(_FORMAT).format(record) + "\n"


class ProgressDisplay:
    """A bar for each activity on a terminal, and a line for each in a log. Silent once closed."""

    def __init__(self) -> None:
        console = rich.console.Console(stderr=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.DownloadColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._closed = False

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._bars.stop()

    def show(self, progress: Progress) -> None:
        if self._closed:
            return
        if progress.activity not in self._tasks:
            self._tasks[progress.activity] = self._bars.add_task(progress.activity)
            if self._bars.disable:
                print(progress.activity, file=sys.stderr)
        self._bars.update(self._tasks[progress.activity], completed=progress.done, total=progress.total)


def announce(name: str, info: EngineInfo, others: Sequence[str], urls: Sequence[str]) -> None:
    ram = f", {info.cache_bytes >> 20} MiB of RAM for the cache" if info.cache_bytes else ""
    lines = [
        f"{name}: {info.description}",
        *(info.plan.lines() if info.plan else ()),
        f"A queue of {info.queue}{ram}",
        *([] if info.dimensions else [f"Format of replies: {info.format}"]),
        *(f"{other}: loaded on first use" for other in others),
        f"Serving on {' and '.join(urls)} (OpenAI base URL: {urls[0]}/v1)",
    ]
    print("\n".join(lines), flush=True)
