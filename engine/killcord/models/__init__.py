"""From a name or a path to a GGUF file on this machine: found, downloaded or imported."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from killcord.models import gguf_files, importer
from killcord.models.importer import Quantizer
from killcord.models.source import MissingFiles, Source
from killcord.values.errors import ModelError
from killcord.values.observer import Report

__all__ = ["LocalModel", "find_model"]

_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\b[\w.-]+\b/\b[\w.-]{1,96}\b", re.ASCII)
_MODEL_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")
_FORMS = "Give a GGUF file, a folder[:quant] or a Hugging Face owner/repo[:quant]."


@dataclass(frozen=True)
class LocalModel:
    """`name` is what replies call the model, never a path. `path` is its GGUF, or the first part of it."""

    name: str
    path: Path


def find_model(
    model: str | os.PathLike[str], report: Report, quantizer: Quantizer | None = None
) -> LocalModel:
    """Find `model`, a GGUF file, a `folder[:quant]` or a `repo[:quant]`. Blocks until it is on disk.

    K-quants are imported only with a `quantizer`, which the backend has.
    """
    try:
        match _parse_reference(model):
            case str(repo), quant:
                return LocalModel(_with_quant(repo, quant), _find_in_repo(repo, quant, report, quantizer))
            case Path() as path, quant if path.is_dir():
                name = _with_quant(path.resolve().name if path.name == ".." else path.name, quant)
                return LocalModel(name, _find_in(Source.of_folder(path), quant, report, quantizer))
            case Path() as path, None:
                return LocalModel(gguf_files.stem(path.name), gguf_files.checked_first_part(path))
            case _, quant:
                raise ModelError(f"A single file has no quants to choose from: drop ':{quant}'.")
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or model}: {error.strerror or error}.") from error


def _with_quant(name: str, quant: str | None) -> str:
    return f"{name}:{quant}" if quant else name


def _find_in_repo(repo: str, quant: str | None, report: Report, quantizer: Quantizer | None) -> Path:
    from killcord.models import hub  # huggingface_hub is slow to import, and a local model does without it.

    for snapshot in hub.cached_snapshots(repo):
        with suppress(MissingFiles):
            return _find_in(snapshot, quant, report, quantizer)
    with hub.open_latest_snapshot(repo, report) as latest:
        return _find_in(latest, quant, report, quantizer)


def _find_in(source: Source, quant: str | None, report: Report, quantizer: Quantizer | None) -> Path:
    ggufs = gguf_files.list_ggufs(source.files)
    if not ggufs or (importer.can_write(source, quant, quantizer) and not gguf_files.matching(ggufs, quant)):
        return importer.import_checkpoint(source, quant, report, quantizer)
    parts = gguf_files.part_names(gguf_files.choose(ggufs, quant, source.label))
    return gguf_files.checked_first_part(source.fetch(parts)[0])


def _parse_reference(model: str | os.PathLike[str]) -> tuple[Path | str, str | None]:
    """A path or a repo id, and the quant. What exists on disk wins over a repo of the same name."""
    text = os.fspath(model)
    if not text:
        raise ModelError(f"The model's name is empty. {_FORMS}")
    if (path := _absolute(text)).exists():
        return path, None

    name, _, quant = text.rpartition(":")
    if not name:
        name, quant = text, ""
    elif (path := _absolute(name)).exists():
        return path, quant or None

    if isinstance(model, str) and _REPO_ID.fullmatch(name) and not name.endswith(_MODEL_FILE_SUFFIXES):
        return name, quant or None
    raise ModelError(f"There is no file or folder {text!r}. {_FORMS}")


def _absolute(text: str) -> Path:
    # Links stay as they are: the parts of a split GGUF are found by name.
    # Path.expanduser would raise on an unknown user.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
