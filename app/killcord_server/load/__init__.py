"""The commands `killcord bench` and `killcord storm`. `killcord_load` does their work."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from killcord_load.options import options_of


def add_flags(command: Any, owner: type) -> None:
    """Shows typer a parameter for each field of `owner`, in place of the command's `**flags`."""
    *own, _ = signature(command).parameters.values()
    command.__signature__ = Signature([*_parameters(owner), *own])


def read_flags(owner: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `owner`. A flag without a value leaves its field at the default."""
    return {
        field.name: option.parse(value) if option.parse else value
        for field, _, option in options_of(owner)
        if (value := flags[field.name]) is not None
    }


def _parameters(owner: type) -> Iterator[Parameter]:
    for field, kind, option in options_of(owner):
        default: Any = field.default
        if field.kw_only:
            default = ",".join(default) if option.among else default
            flag = typer.Option(*option.names, **option.flag)
        else:
            default, flag = Parameter.empty, typer.Argument(**option.flag)
        yield Parameter(
            field.name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=None if default is MISSING else default,
            annotation=Annotated[str if option.parse else kind, flag],
        )
