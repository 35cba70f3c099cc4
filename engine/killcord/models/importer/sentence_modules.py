"""What sentence-transformers does around a model to make one vector of a text."""

from typing import Annotated, Any

import msgspec
from gguf import PoolingType

from killcord.models.importer.checkpoint import POOLING_FOLDER, HfCheckpoint
from killcord.models.source import MissingFiles

_POOLING_CONFIG = f"{POOLING_FOLDER}/config.json"
_MODE_FLAG = "pooling_mode_"


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    def kind(self) -> str:
        """The library has moved its classes between packages."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelSettings(msgspec.Struct):
    default_prompt_name: str | None = None
    prompts: dict[str, str | None] = {}
    truncate_dim: int | None = None


class InputSettings(msgspec.Struct, forbid_unknown_fields=True):
    """Any other field is an argument for the model or the tokenizer."""

    max_seq_length: Annotated[int, msgspec.Meta(gt=2)] | None = None
    do_lower_case: bool = False


class _LengthConfig(msgspec.Struct):
    model_max_length: Annotated[float, msgspec.Meta(gt=2)] | None = None


def read_pooling(checkpoint: HfCheckpoint) -> PoolingType:
    _check_only_pools(checkpoint)
    config = checkpoint.read_json(_POOLING_CONFIG, dict[str, Any])
    flagged = [
        key.removeprefix(_MODE_FLAG) for key, on in config.items() if on and key.startswith(_MODE_FLAG)
    ]
    # The library takes the mean unless it is turned off, even beside another mode.
    if f"{_MODE_FLAG}mean_tokens" not in config:
        flagged.append("mean_tokens")
    match config.get("pooling_mode") or flagged:
        case "mean" | ["mean" | "mean_tokens"]:
            return PoolingType.MEAN
        case "cls" | ["cls" | "cls_token"]:
            return PoolingType.CLS
        case modes:
            raise checkpoint.refusal(f"its pooling is {modes!r}, not the mean or the CLS token")


def _check_only_pools(checkpoint: HfCheckpoint) -> None:
    _require(checkpoint, "modules.json")
    modules = checkpoint.read_json("modules.json", list[_Module])
    kinds = [module.kind() for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise checkpoint.refusal(f"its modules are {kinds}, not Transformer, Pooling and perhaps Normalize")
    if [module.path for module in modules[:2]] != ["", POOLING_FOLDER]:
        raise checkpoint.refusal(f"its modules are not in its own folder and in {POOLING_FOLDER}")
    _require(checkpoint, _POOLING_CONFIG)
    settings = checkpoint.read_json("config_sentence_transformers.json", _ModelSettings)
    if settings.prompts.get(settings.default_prompt_name or "") or settings.truncate_dim:
        raise checkpoint.refusal("it has a default prompt, or cuts its vectors short (truncate_dim)")


def _require(checkpoint: HfCheckpoint, name: str) -> None:
    if name not in checkpoint.settings_files:
        raise checkpoint.refusal(f"it has no {name} to say how its tokens are pooled", MissingFiles)


def read_input_settings(checkpoint: HfCheckpoint) -> InputSettings:
    return checkpoint.read_json("sentence_bert_config.json", InputSettings)


def longest_input(checkpoint: HfCheckpoint, positions: int) -> int:
    """How many tokens sentence-transformers reads, [CLS] and [SEP] included. It drops the rest."""
    limit = (
        read_input_settings(checkpoint).max_seq_length
        or checkpoint.read_json("tokenizer_config.json", _LengthConfig).model_max_length
    )
    return int(min(limit or positions, positions))
