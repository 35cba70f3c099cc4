"""From a name or a path to a GGUF file on this machine: found, downloaded or imported."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from killcord.models import gguf_files, importer
from killcord.models.heads import find_head_beside, find_head_in
from killcord.models.importer import Quantizer
from killcord.models.source import MissingFiles, Source
from killcord.values.errors import ModelError
from killcord.values.observer import Report
from killcord.values.settings import LocalModel

__all__ = ["LocalModel", "find_model"]

_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\b[\w.-]+\b/\b[\w.-]{1,96}\b", re.ASCII)
_MODEL_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")
_FORMS = "Give a GGUF file, a folder[:quant] or a Hugging Face owner/repo[:quant]."


def find_model(
    model: str | os.PathLike[str],
    report: Report,
    quantizer: Quantizer | None = None,
    *,
    with_head: bool = True,
) -> LocalModel:
    """Find `model`, a GGUF file, a `folder[:quant]` or a `repo[:quant]`. Blocks until it is on disk.

    K-quants are imported only with a `quantizer`, which the backend has. Without `with_head`, no MTP head
    is looked for or downloaded.
    """

    def find_in(source: Source, name: str, quant: str | None) -> LocalModel:
        name, ggufs = f"{name}:{quant}" if quant else name, gguf_files.list_ggufs(source)
        if not ggufs or (
            importer.can_write(source, quant, quantizer) and not gguf_files.matching(ggufs, quant)
        ):
            return LocalModel(name, importer.import_checkpoint(source, quant, report, quantizer))
        chosen = gguf_files.choose(ggufs, quant, source.label)
        path = gguf_files.fetch(source, chosen)
        return LocalModel(name, path, find_head_in(source, chosen) if with_head else None)

    try:
        match _parse_reference(model):
            case str(repo), quant:
                return _find_in_repo(repo, report, partial(find_in, name=repo, quant=quant))
            case Path() as path, quant if path.is_dir():
                name = path.resolve().name if path.name == ".." else path.name
                return find_in(Source.of_folder(path), name, quant)
            case Path() as path, None:
                first = gguf_files.checked_first_part(path)
                return LocalModel(
                    gguf_files.stem(path.name), first, find_head_beside(first) if with_head else None
                )
            case _, quant:
                raise ModelError(f"A single file has no quants to choose from: drop ':{quant}'.")
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or model}: {error.strerror or error}.") from error


def _find_in_repo(repo: str, report: Report, find_in: Callable[[Source], LocalModel]) -> LocalModel:
    from killcord.models import hub  # huggingface_hub is slow to import, and a local model does without it.

    for snapshot in hub.cached_snapshots(repo):
        with suppress(MissingFiles):
            return find_in(snapshot)
    with hub.open_latest_snapshot(repo, report) as latest:
        return find_in(latest)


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
