"""What the two commands do alike: run, spell numbers, draw tables and write files."""

import io
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import rich.box
import rich.console
import rich.table
import trio

from killcord import KillcordError

_Result = TypeVar("_Result")
_NEVER_WRAP = 10_000


@dataclass(frozen=True, slots=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: range = range(0)  # the columns to align right


def run_until_interrupted(main: Callable[[], Awaitable[_Result]]) -> _Result:
    try:
        return trio.run(main)
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):  # Ctrl-C inside a nursery
            raise KeyboardInterrupt from None
        raise


def number(value: float) -> str:
    """Three significant digits, and every digit of a count."""
    if value == round(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def plain_text(blocks: Iterable[str | Table]) -> str:
    """Tables are Markdown, so that they can be pasted. Nothing in the blocks is taken for markup."""
    text = io.StringIO()
    console = rich.console.Console(
        file=text, width=_NEVER_WRAP, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    for block in blocks:
        console.print(block if isinstance(block, str) else _markdown(block))
    lines = "\n".join(line.rstrip() for line in text.getvalue().splitlines())
    return lines.replace("\n\n\n", "\n\n").rstrip()


def _markdown(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.MARKDOWN)
    for index, name in enumerate(table.head):
        drawn.add_column(name, justify="right" if index in table.numeric else "left")
    for row in table.rows:
        drawn.add_row(*row)
    return drawn


def require_writable(*paths: Path | None) -> None:
    """Now, not after an hour of measuring."""
    for path in paths:
        if path and not os.access(path if path.exists() else path.parent, os.W_OK):
            raise KillcordError(f"cannot write {path}")


def render_json(report: object) -> str:
    return msgspec.json.format(msgspec.json.encode(report)).decode() + "\n"


def write_if_asked(path: Path | None, render: Callable[[_Result], str], report: _Result) -> None:
    try:
        if path:
            path.write_text(render(report), encoding="utf-8")
    except OSError as error:
        raise KillcordError(f"cannot write the results: {error}") from None
