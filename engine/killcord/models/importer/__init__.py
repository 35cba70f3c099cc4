"""Imports a safetensors checkpoint as a GGUF, once."""

from collections.abc import Callable
from pathlib import Path

from killcord.models.gguf_files import canonical
from killcord.models.importer import cache
from killcord.models.importer.checkpoint import HfCheckpoint, holds_checkpoint
from killcord.models.source import Source
from killcord.values.errors import ModelError
from killcord.values.observer import Report

# Raise it with every change to what an import writes: cached imports are then rebuilt.
VERSION = 2

# Writes the GGUF at the first path to the second, as a K-quant.
Quantizer = Callable[[Path, Path, str, Report], None]

_OWN_QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
# Q2_K_S and the I-quants want an importance matrix.
_K_QUANTS = ("Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K")


def _writable(quantizer: Quantizer | None) -> tuple[str, ...]:
    return _OWN_QUANTS + _K_QUANTS if quantizer else _OWN_QUANTS


def can_write(source: Source, quant: str | None, quantizer: Quantizer | None) -> bool:
    return holds_checkpoint(source) and (quant is None or canonical(quant) in _writable(quantizer))


def import_checkpoint(source: Source, quant: str | None, report: Report, quantizer: Quantizer | None) -> Path:
    checkpoint = HfCheckpoint(source)
    if not can_write(source, quant, quantizer):
        raise ModelError(
            f"{source.label} cannot be imported as {quant!r}. "
            f"Name one of {', '.join(_writable(quantizer))}, or use a GGUF of the model."
        )
    quant = quant and canonical(quant)
    if checkpoint.weights_are_local() and (entry := cache.entry_path(checkpoint, quant, VERSION)).is_file():
        return entry

    from killcord.models.importer.convert import import_to_cache  # gguf and numpy are slow to import.

    return import_to_cache(checkpoint, quant, VERSION, report, quantizer if quant in _K_QUANTS else None)
