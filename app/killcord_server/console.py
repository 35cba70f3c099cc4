"""What the command line shows while a model loads and once it is served."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
import rich.progress

from killcord import EngineInfo, Progress


def start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s", level=logging.WARNING)
    logging.getLogger("killcord").setLevel(level.upper())


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """A bar for each activity on a terminal, and a line for each in a log."""
    console = rich.console.Console(stderr=True)
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def show(progress: Progress) -> None:
        if progress.activity not in tasks:
            tasks[progress.activity] = bars.add_task(progress.activity)
            if bars.disable:
                print(progress.activity, file=sys.stderr)
        bars.update(tasks[progress.activity], completed=progress.done, total=progress.total)

    with bars:
        yield show


def announce(info: EngineInfo, urls: list[str]) -> None:
    checkpoints = f", {info.checkpoint_bytes >> 20} MiB for checkpoints" if info.checkpoint_bytes else ""
    print(
        f"{info.model}: {info.description}\n"
        f"{info.slots} slots, a queue of {info.queue}, up to {info.ctx} tokens a request, "
        f"a pool of {info.kv_tokens} tokens{checkpoints}\n"
        f"Serving on {' and '.join(urls)} (OpenAI base URL: {urls[0]}/v1)",
        flush=True,
    )
