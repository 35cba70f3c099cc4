"""Makes a flag and an environment variable of each field of a dataclass that has a description."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
import typer
from msgspec import Meta

from killcord import KillcordError

_Command = TypeVar("_Command", bound=Callable[..., None])
_Values = TypeVar("_Values")
_LEFT_TO_US = [("--ctx", 0), ("--slots", -1), ("--threads", -1)]  # as llama-server's users write "choose"
_SWITCH = {"auto": None, "on": True, "off": False}


@dataclass(frozen=True, slots=True)
class _Flag:
    name: str
    kind: Any
    default: object
    meta: Meta
    read: Callable[[Any], object] = lambda given: given

    @property
    def spelling(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def value(self, given: object) -> object:
        if (self.spelling, given) in _LEFT_TO_US:
            return None
        if isinstance(given, int | float):
            try:
                msgspec.convert(given, Annotated[type(given), self.meta])
            except msgspec.ValidationError as error:
                raise KillcordError(f"{self.spelling} is not valid: {error}") from None
        return self.read(given)

    @property
    def parameter(self) -> inspect.Parameter:
        is_file = self.kind == Path | None
        option = typer.Option(
            self.spelling,
            *(self.meta.extra or {}).get("spellings", ()),
            envvar=f"KILLCORD_{self.name.upper()}",
            help=self.meta.description,
            exists=is_file,
            dir_okay=not is_file,
            show_default=self.default is not None,
        )
        kind = Annotated[self.kind, option]  # type: ignore[name-defined]
        return inspect.Parameter(
            self.name, inspect.Parameter.KEYWORD_ONLY, default=self.default, annotation=kind
        )


def with_flags(*classes: type) -> Callable[[_Command], _Command]:
    """The command takes their values in its last parameter, `**flags`."""

    def add(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(flag.parameter for cls in classes for _, flag in _flags(cls))]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add


def from_flags(cls: type[_Values], flags: Mapping[str, Any]) -> _Values:
    return cls(**{field: flag.value(flags[flag.name]) for field, flag in _flags(cls)})


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise KillcordError(f"{path} is not UTF-8 text") from None


def _flags(cls: type) -> Iterator[tuple[str, _Flag]]:
    for field, hint in get_type_hints(cls, include_extras=True).items():
        if get_origin(hint) is Annotated and (meta := get_args(hint)[1]).description:
            yield field, _flag(field, get_args(hint)[0], getattr(cls, field), meta)


def _flag(name: str, kind: Any, default: object, meta: Meta) -> _Flag:
    if kind == bool | None:
        return _Flag(name, Literal["auto", "on", "off"], "auto", meta, _SWITCH.get)
    if default is True:
        opposite = Meta(description=f"Never {str(meta.description).lower()}")
        return _Flag(f"no_{name}", bool, False, opposite, lambda given: not given)
    if meta.extra and meta.extra.get("from_file"):
        return _Flag(name, Path | None, None, meta, lambda path: path and read_text(path))
    return _Flag(name, get_args(kind)[0] | None if default is None else kind, default, meta)
