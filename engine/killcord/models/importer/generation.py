"""Carries over what generation_config.json says about sampling."""

import logging
from typing import Annotated, Any

import msgspec
from gguf import GGUFWriter

from killcord.models.importer.checkpoint import Checkpoint

logger = logging.getLogger("killcord.models")

# Only what a GGUF can hold is checked here. Whether it makes sense is judged when that is loaded.
_Whole = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]
_Real = Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]


def describe_sampling(checkpoint: Checkpoint, writer: GGUFWriter) -> None:
    config = checkpoint.read_json("generation_config.json", dict[str, Any])

    def stated(key: str, shape: Any) -> Any:
        try:
            return msgspec.convert(config.get(key), shape | None)
        except msgspec.ValidationError as error:
            logger.warning("%s: %s in generation_config.json is left out (%s).", checkpoint.label, key, error)
            return None

    # Most files are silent on do_sample, so only an outright false counts as asking for greedy decoding.
    temperature: Any = 0.0 if stated("do_sample", bool) is False else stated("temperature", _Real)
    for add, value in (
        (writer.add_sampling_temp, temperature),
        (writer.add_sampling_top_k, stated("top_k", _Whole)),
        (writer.add_sampling_top_p, stated("top_p", _Real)),
        (writer.add_sampling_min_p, stated("min_p", _Real)),
        (writer.add_sampling_penalty_repeat, stated("repetition_penalty", _Real)),
    ):
        if value is not None:
            add(value)
    if suppressed := stated("suppress_tokens", list[_Whole]):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)
