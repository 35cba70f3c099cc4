"""llama.cpp's quantizer, for the importer. Its one long call cannot be stopped, so it gets a process."""

from pathlib import Path

from killcord.models.child import open_child
from killcord.values.observer import Report

_SCRIPT = Path(__file__).with_name("llama") / "quantizer_child.py"


def quantize(source: Path, target: Path, quant: str, report: Report) -> None:
    with open_child(_SCRIPT, job=f"Quantizing to {quant}", report=report) as child:
        child.ask({"source": str(source), "target": str(target), "quant": quant}, f"Quantizing to {quant}")
