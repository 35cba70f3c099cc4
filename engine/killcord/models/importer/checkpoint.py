"""The files of a checkpoint as the transformers library saves it."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from killcord.models.source import MissingFiles, Source, wrong_file
from killcord.values.errors import ModelError

T = TypeVar("T")

NAMED_TEMPLATES_FOLDER = "additional_chat_templates/"
POOLING_FOLDER = "1_Pooling"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    f"{POOLING_FOLDER}/config.json",
)


class _WeightsIndex(msgspec.Struct):
    weight_map: dict[str, str]


def holds_checkpoint(source: Source) -> bool:
    return "config.json" in source.files and not source.files.isdisjoint({_WEIGHTS, _WEIGHTS_INDEX})


class HfCheckpoint:
    """Fetches each file when it is first needed, so that a refusal comes before the large downloads."""

    def __init__(self, source: Source) -> None:
        if not holds_checkpoint(source):
            raise MissingFiles(
                f"{source.label} holds no GGUF file, and no config.json with {_WEIGHTS}. "
                "Use a GGUF of the model."
            )
        self._source = source
        self.label = source.label
        self.settings_files = sorted(
            name for name in source.files if name in _SETTINGS or name.startswith(NAMED_TEMPLATES_FOLDER)
        )

    def refusal(self, reason: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind(f"{self.label} cannot be imported: {reason}. Use a GGUF of the model.")

    def read_text(self, name: str) -> str:
        [path] = self._source.fetch([name])
        try:
            return path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise wrong_file(path, "is not UTF-8 text. Download it again.") from error

    def read_json(self, name: str, shape: type[T]) -> T:
        """A file that is not there reads as an empty object."""
        content: Any = {}
        if name in self._source.files:
            [path] = self._source.fetch([name])
            try:
                content = json.loads(path.read_bytes())
            except ValueError as error:
                raise wrong_file(path, f"is not valid JSON ({error}). Download it again.") from error
        return self.convert(content, shape, name)

    def convert(self, content: object, shape: type[T], origin: str) -> T:
        try:
            return msgspec.convert(content, shape)
        except msgspec.ValidationError as error:
            raise self.refusal(f"{origin} is not understood ({error})") from error

    def weights_are_local(self) -> bool:
        return all(map(self._source.is_local, self._weight_files()))

    def fetch_weights(self) -> list[Path]:
        return self._source.fetch(self._weight_files())

    def fingerprint(self) -> list[object]:
        """Changes when a file does. Weights are too large to hash at each start."""
        settings = [
            hashlib.sha256(it.read_bytes()).digest() for it in self._source.fetch(self.settings_files)
        ]
        weights = [
            (it.resolve().name, it.stat().st_size, it.stat().st_mtime_ns) for it in self.fetch_weights()
        ]
        return [self.settings_files, settings, weights]

    def _weight_files(self) -> list[str]:
        if _WEIGHTS in self._source.files:
            return [_WEIGHTS]
        return sorted(set(self.read_json(_WEIGHTS_INDEX, _WeightsIndex).weight_map.values()))
