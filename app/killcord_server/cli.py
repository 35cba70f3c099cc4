"""The `killcord` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from killcord import KillcordError
from killcord_server.lend_command import lend
from killcord_server.serve_command import serve

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cli.command()(serve)
cli.command()(lend)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("killcord"))
        raise typer.Exit


@cli.callback()
def killcord(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """An LLM server that stops work nobody waits for."""


def main() -> None:
    if sys.argv[1:2] not in (["serve"], ["lend"]):  # a server starts sooner without the load tools
        from killcord_server.load.bench import bench
        from killcord_server.load.storm import storm

        cli.command()(bench)
        cli.command()(storm)
    try:
        cli()
    except* KillcordError as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        sys.exit(f"killcord: {first}")
