"""Tells a path from a repo id, and splits off the quant."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from killcord.values.errors import ModelError

_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\b[\w.-]+\b/\b[\w.-]{1,96}\b", re.ASCII)
_MODEL_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")
_FORMS = "Give a GGUF file, a folder[:quant] or a Hugging Face owner/repo[:quant]."


@dataclass(frozen=True)
class PathReference:
    path: Path
    quant: str | None


@dataclass(frozen=True)
class RepoReference:
    repo: str
    quant: str | None


def parse_reference(model: str | os.PathLike[str]) -> PathReference | RepoReference:
    """What exists on disk wins over a repo of the same name."""
    text = os.fspath(model)
    if not text:
        raise ModelError(f"The model's name is empty. {_FORMS}")
    if (path := _absolute(text)).exists():
        return PathReference(path, None)

    name, _, quant = text.rpartition(":")
    if not name:
        name, quant = text, ""
    elif (path := _absolute(name)).exists():
        return PathReference(path, quant or None)

    if isinstance(model, str) and _REPO_ID.fullmatch(name) and not name.endswith(_MODEL_FILE_SUFFIXES):
        return RepoReference(name, quant or None)
    raise ModelError(f"There is no file or folder {text!r}. {_FORMS}")


def _absolute(text: str) -> Path:
    # Links stay as they are: the parts of a split GGUF are found by name.
    # Path.expanduser would raise on an unknown user.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
