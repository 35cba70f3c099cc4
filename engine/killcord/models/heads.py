"""The MTP head that belongs to a model, where it has a file of its own. A model runs without it too."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from killcord.models import gguf_files
from killcord.models.gguf_files import Gguf
from killcord.models.source import Source
from killcord.values.errors import ModelError

logger = logging.getLogger("killcord.models")


def find_head_in(source: Source, name: str) -> Path | None:
    """For the model `name`, one of the files of a repo or a folder."""
    model, models = Gguf.named(name), gguf_files.list_ggufs(source)
    taken = {_folder(other) for other in models} - {_folder(model), *_folder(model).parents}
    heads = [head for head in gguf_files.list_heads(source) if _folder(head) not in taken]
    if len({other.model_words for other in models}) > 1:
        heads = _named_after(model, heads)
    return _fetch_best(source, model, heads)


def find_head_beside(path: Path) -> Path | None:
    """For a single file, whose folder may hold anything."""
    folder = Source(str(path.parent), path.parent, (file.name for file in path.parent.glob("*")))
    model, heads = Gguf.named(path.name), gguf_files.list_heads(folder)
    return None if model in heads else _fetch_best(folder, model, _named_after(model, heads))


def _named_after(model: Gguf, heads: Sequence[Gguf]) -> list[Gguf]:
    return [head for head in heads if head.model_words == model.model_words]


def _fetch_best(source: Source, model: Gguf, heads: Sequence[Gguf]) -> Path | None:
    def rank(head: Gguf) -> tuple[int, ...]:
        is_above = _folder(model).is_relative_to(_folder(head))
        return (
            # A cached snapshot lists files that it lacks, and is not to ask the hub for them.
            all(map(source.can_fetch, gguf_files.part_names(head.name))),
            len(_folder(head).parts) if is_above else -1,
            head.quant == model.quant,
            -abs(head.bits - model.bits),
            head.bits,
        )

    if not heads:
        return None
    best = max(_named_after(model, heads) or heads, key=rank)
    try:
        return gguf_files.fetch(source, best.name)
    except (ModelError, OSError) as error:
        logger.warning("The MTP head %s is not used: %s", best.name, error)
        return None


def _folder(gguf: Gguf) -> PurePosixPath:
    return PurePosixPath(gguf.name).parent
