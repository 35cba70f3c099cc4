"""Imports a safetensors checkpoint as a GGUF, once."""

from pathlib import Path

from killcord.models.gguf_files import canonical
from killcord.models.importer import cache
from killcord.models.importer.checkpoint import HfCheckpoint, holds_checkpoint
from killcord.models.source import Source
from killcord.values.errors import ModelError
from killcord.values.observer import Report

# Raise it with every change to what an import writes: cached imports are then rebuilt.
VERSION = 2

_WRITABLE_QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


def can_write(source: Source, quant: str | None) -> bool:
    return holds_checkpoint(source) and (quant is None or canonical(quant) in _WRITABLE_QUANTS)


def import_checkpoint(source: Source, quant: str | None, report: Report) -> Path:
    checkpoint = HfCheckpoint(source)
    if not can_write(source, quant):
        raise ModelError(
            f"{source.label} cannot be imported as {quant!r}. "
            f"Name one of {', '.join(_WRITABLE_QUANTS)}, or use a GGUF of the model."
        )
    quant = quant and canonical(quant)
    if checkpoint.weights_are_local() and (entry := cache.entry_path(checkpoint, quant, VERSION)).is_file():
        return entry

    from killcord.models.importer.convert import import_to_cache  # gguf and numpy are slow to import.

    return import_to_cache(checkpoint, quant, VERSION, report)
