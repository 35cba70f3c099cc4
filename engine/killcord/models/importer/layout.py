"""The sizes that config.json gives, and the check that a checkpoint's tensors are just those they imply."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
from gguf import GGUFWriter

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.tensors import StoredTensor

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=512)]  # llama.cpp asserts it.
Epsilon = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Dimensions(msgspec.Struct):
    """What the config.json of every architecture states."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    architectures: list[str] | None = None

    def describe_dimensions(self, writer: GGUFWriter) -> None:
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor, or a module whose weight has this shape."""

    stored_name: str
    gguf_name: str
    shape: tuple[int, ...]
    rotary_size: int | None = None

    def parameters(self, stored_prefix: str, gguf_prefix: str, *, bias: bool) -> Iterator["TensorSpec"]:
        stored, gguf = stored_prefix + self.stored_name, gguf_prefix + self.gguf_name
        yield TensorSpec(f"{stored}.weight", f"{gguf}.weight", self.shape, self.rotary_size)
        if bias:
            yield TensorSpec(f"{stored}.bias", f"{gguf}.bias", self.shape[:1], self.rotary_size)


def match_tensors(
    checkpoint: HfCheckpoint, stored: Mapping[str, StoredTensor], expected: Iterable[TensorSpec]
) -> dict[str, StoredTensor]:
    """The stored tensors by their names in GGUF."""
    left, tensors = dict(stored), {}
    for wanted in expected:
        name = wanted.stored_name
        if not (tensor := left.pop(name, None)):
            raise checkpoint.refusal(f"it lacks tensor {name!r}")
        if tensor.shape != wanted.shape:
            raise checkpoint.refusal(
                f"tensor {name!r} has shape {tensor.shape}, but config.json implies {wanted.shape}"
            )
        tensors[wanted.gguf_name] = replace(tensor, rotary_size=wanted.rotary_size)
    if left:
        raise checkpoint.refusal(f"tensor {min(left)!r} is no part of the model that config.json describes")
    return tensors
