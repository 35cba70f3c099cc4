"""An option is a dataclass field annotated with an `Option`. Its flag, default and check follow from that."""

import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

import msgspec

from killcord import KillcordError

# Not the variable of `killcord serve`, whose key would otherwise go to every server that is tested.
KEY_VARIABLE = "KILLCORD_TARGET_KEY"
DAY = 86_400
SEED_FLAG: Mapping[str, Any] = {"min": 0, "max": 2**53, "show_default": "a new one"}


class Option:
    """`between` bounds a number, and `among` the words of a list, whose flag takes them with commas.

    `parse` reads the flag's text. `names` and `flag` go to typer, so only the command applies them.
    """

    def __init__(
        self,
        description: str,
        *names: str,
        between: tuple[float, float] | None = None,
        among: Sequence[str] = (),
        parse: Callable[[str], object] | None = None,
        **flag: Any,
    ) -> None:
        self.names = names
        self.between = between
        self.among = among
        self.parse = comma_separated if among else parse
        self.flag = {"help": description, **flag}


def options_of(owner: Any) -> Iterator[tuple[dataclasses.Field[Any], Any, Option]]:
    """Each field of the dataclass, with its bare type and its `Option`."""
    for field in dataclasses.fields(owner):
        kind, option = get_args(field.type)
        yield field, kind, option


def check_options(owner: object) -> None:
    for field, kind, option in options_of(owner):
        name, value = field.name, getattr(owner, field.name)
        if get_origin(kind) is Literal:
            _require_among(name, [value], get_args(kind))
        elif option.among:
            _require_among(name, value, option.among)
        elif option.between and value is not None:
            least, most = option.between
            if not least <= value <= most:
                raise KillcordError(f"{name} must be from {least} to {most}, not {value}")


def _require_among(name: str, chosen: Sequence[str], known: Sequence[str]) -> None:
    if not chosen or not set(chosen) <= set(known):
        raise KillcordError(f"{name} must be among {', '.join(known)}, not {','.join(chosen)!r}")


def new_seed() -> int:
    return secrets.randbelow(10**9)


def comma_separated(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise KillcordError(f"--fields needs a JSON object: {error}") from None
