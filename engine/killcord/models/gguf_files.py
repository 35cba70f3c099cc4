"""GGUF files, whole or split: the parts and the quant that their names state, and which one to take."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from killcord.models.source import MissingFiles, Source, read_head, wrong_file
from killcord.values.errors import ModelError

_HEAD = "MTP"
_DRAFTERS = (_HEAD, "DFLASH", "DFLASH2", "EAGLE3", "DSPARK")
_DRAFTER_SHARE = 0.5  # of its model's weights at most; a small model's head has a third, with the embeddings
_UNSTATED_BITS = 8  # midway among the usual quants
_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(?!0{5})(\d{5})\.gguf$")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML]))*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4)"
    r"(?![A-Z0-9])"
)
# Near four bits first, then upwards in size. Anything below four bits is a last resort.
_PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q5_K", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "BF16", "F16", "F32"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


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


def fetch(source: Source, name: str) -> Path:
    """The checked first part of the model `name`, after any download."""
    return checked_first_part(source.fetch(part_names(name))[0])


def _check_magic(path: Path) -> None:
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file. Give a GGUF file.")
    if read_head(path).startswith(b"GGUF"):
        return
    if path.suffix == ".safetensors":
        raise wrong_file(path, f"is only a model's weights. Give the folder that holds it: {path.parent}")
    raise wrong_file(path, "is not a GGUF file. Give a GGUF file, or a folder or repo that holds a model.")


@dataclass(frozen=True)
class Gguf:
    """One model: its file or first part, and the quant that its name or its folder's name states."""

    name: str
    quant: str | None

    @classmethod
    def named(cls, name: str) -> Self:
        stated = _QUANT.findall(stem(name).upper())
        return cls(part_names(name)[0], canonical(stated[-1]) if stated else None)

    @property
    def file(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def bits(self) -> int:
        stated = re.search(r"\d+", self.quant or "")
        return int(stated[0]) if stated else _UNSTATED_BITS

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(re.findall(r"[^\W_]+", _QUANT.sub("", stem(self.file).upper())))

    @property
    def model_words(self) -> tuple[str, ...]:
        """What the names of all quants of one model, and of its heads, have in common."""
        return tuple(word for word in self.words if word not in _DRAFTERS)


def canonical(quant: str) -> str:
    return re.sub(r"^FP(?=16|32)", "F", quant.upper())


def list_ggufs(source: Source) -> list[Gguf]:
    ggufs = _list_all(source.files)
    return [gguf for gguf in ggufs if not _drafter_kind(gguf, ggufs, source)]


def list_heads(source: Source) -> list[Gguf]:
    ggufs = _list_all(source.files)
    return [gguf for gguf in ggufs if _drafter_kind(gguf, ggufs, source) == _HEAD]


def _list_all(files: Iterable[str]) -> list[Gguf]:
    by_stem: dict[str, Gguf] = {}
    # Shortest first: of a model that is offered both whole and split, the whole file is kept.
    for name in sorted((name for name in files if name.lower().endswith(".gguf")), key=len):
        by_stem.setdefault(stem(name), Gguf.named(name))
    return sorted((gguf for gguf in by_stem.values() if not _is_companion(gguf)), key=lambda gguf: gguf.name)


def _is_companion(gguf: Gguf) -> bool:
    """A vision projector or an importance matrix. Weights made with the last state a quant."""
    file = gguf.file.lower()
    return "mmproj" in file or ("imatrix" in file and gguf.quant is None)


def _drafter_kind(gguf: Gguf, others: Sequence[Gguf], source: Source) -> str | None:
    """A whole model's name may have such a word too, though not first. Then the size tells them apart."""
    kind = next((word for word in gguf.words if word in _DRAFTERS), None)
    if kind is None or kind == gguf.words[0]:
        return kind
    models = (other for other in others if set(other.words) <= set(gguf.model_words))
    is_small = (_weights(gguf, source) < _DRAFTER_SHARE * _weights(model, source) for model in models)
    return kind if any(is_small) else None


def _weights(gguf: Gguf, source: Source) -> float:
    """Roughly how many. A quant takes about one bit more than it states."""
    return 8 * sum(map(source.size, part_names(gguf.name))) / (gguf.bits + 1)


def matching(ggufs: Sequence[Gguf], wanted: str | None) -> list[Gguf]:
    """The files that answer to `wanted`, a quant or a file's name, or else to the best default."""
    if wanted is None:
        return next(filter(None, (matching(ggufs, quant) for quant in _PREFERRED)), list(ggufs))
    quant = canonical(wanted)
    return (
        [gguf for gguf in ggufs if gguf.quant == quant]
        or [gguf for gguf in ggufs if gguf.quant == f"UD-{quant}"]
        or [gguf for gguf in ggufs if stem(gguf.name).lower() == stem(wanted).lower()]
    )


def choose(ggufs: Sequence[Gguf], wanted: str | None, label: str) -> str:
    match matching(ggufs, wanted):
        case [only]:
            return only.name
        case []:
            offered = ", ".join(sorted({gguf.quant or gguf.name for gguf in ggufs}))
            raise MissingFiles(f"{label} has no quant {wanted!r}. Name one of: {offered}.")
        case several:
            names = ", ".join(gguf.name for gguf in several)
            raise MissingFiles(f"{label} has several models that fit. Name one after a colon: {names}.")
