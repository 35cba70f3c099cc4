"""GGUF files, whole or split: the names of their parts, and a first look at them."""

import re
from pathlib import Path

from killcord.models.source import read_head, wrong_file
from killcord.values.errors import ModelError

_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(?!0{5})(\d{5})\.gguf$")


def stem(name: str) -> str:
    """The name without `.gguf` and without the numbers of a split."""
    return re.sub(r"(?i)\.gguf$", "", _SPLIT_SUFFIX.sub("", name))


def part_names(name: str) -> list[str]:
    """Every part of the model that `name` is a part of, in order."""
    if not (split := _SPLIT_SUFFIX.search(name)):
        return [name]
    return [f"{stem(name)}-{number:05}-of-{split[1]}.gguf" for number in range(1, int(split[1]) + 1)]


def checked_first_part(any_part: Path) -> Path:
    """The file to give to llama.cpp, once all parts are seen to be there and to start as GGUF does."""
    parts = [any_part.with_name(name) for name in part_names(any_part.name)]
    for part in parts:
        if not part.exists():
            raise ModelError(f"{part} is missing. Put all {len(parts)} parts of the model in one folder.")
        _check_magic(part)
    return parts[0]


def _check_magic(path: Path) -> None:
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file. Give a GGUF file.")
    if read_head(path).startswith(b"GGUF"):
        return
    if path.suffix == ".safetensors":
        raise wrong_file(path, f"is only a model's weights. Give the folder that holds it: {path.parent}")
    raise wrong_file(path, "is not a GGUF file. Give a GGUF file, or a folder or repo that holds a model.")
