"""Puts an architecture, a vocabulary and weights together as one GGUF."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

import msgspec
from gguf import GGUFWriter

from killcord.models.importer import Quantizer, cache
from killcord.models.importer.bert import Bert
from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.llama import Llama
from killcord.models.importer.tensor_writer import write_file
from killcord.models.importer.tensors import StoredTensor, Tensor, read_headers
from killcord.values.observer import Report


class Architecture(Protocol):
    """Made from a checkpoint's small files, which it refuses unless it understands them."""

    name: str

    def describe(self, writer: GGUFWriter) -> None:
        """Add the hyperparameters and the vocabulary."""

    def ignores(self, stored_name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not use it."""

    def arrange(self, stored: Mapping[str, StoredTensor], report: Report) -> dict[str, Tensor]:
        """The tensors to write, by their names in GGUF."""


_BY_MODEL_TYPE: Mapping[str | None, Callable[[HfCheckpoint], Architecture]] = MappingProxyType(
    {"llama": Llama, "bert": Bert}
)


class _CommonConfig(msgspec.Struct):
    model_type: str | None = None
    quantization_config: object = None
    quantization: object = None
    auto_map: dict[str, object] | None = None


def import_to_cache(
    checkpoint: HfCheckpoint, quant: str | None, version: int, report: Report, quantizer: Quantizer | None
) -> Path:
    """A `quantizer` makes the quant from a GGUF in the checkpoint's own precision."""
    architecture = _read_architecture(checkpoint)  # Refuses what it can before the weights are downloaded.
    entry = cache.entry_path(checkpoint, quant, version)
    tensors = architecture.arrange(read_headers(checkpoint, architecture.ignores), report)

    def write_as(path: Path, own_quant: str | None) -> None:
        # No general.name: llama.cpp changes the tokenizer of a model whose name looks like Phi-3's.
        with closing(GGUFWriter(path, architecture.name)) as writer:
            architecture.describe(writer)
            write_file(writer, tensors, own_quant, checkpoint, report)

    def write(path: Path) -> None:
        if quant and quantizer:
            with cache.partial_file(entry) as unquantized:
                write_as(unquantized, None)
                quantizer(unquantized, path, quant, report)
        else:
            write_as(path, quant)

    cache.build(entry, write, report)
    return entry


def _read_architecture(checkpoint: HfCheckpoint) -> Architecture:
    config = checkpoint.read_json("config.json", _CommonConfig)
    if config.model_type not in _BY_MODEL_TYPE:
        supported = " or ".join(map(repr, _BY_MODEL_TYPE))
        raise checkpoint.refusal(f"its model_type is {config.model_type!r}, not {supported}")
    if config.quantization_config or config.quantization:
        raise checkpoint.refusal("its weights are already quantized (quantization_config)")
    if config.auto_map:
        raise checkpoint.refusal("it comes with code of its own (auto_map)")
    return _BY_MODEL_TYPE[config.model_type](checkpoint)
