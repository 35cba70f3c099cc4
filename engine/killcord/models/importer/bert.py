"""BERT as an embedding model: its settings and its tensors, as transformers and as llama.cpp name them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gguf import GGUFWriter

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.layout import Count, Dimensions, Epsilon, TensorSpec, match_tensors
from killcord.models.importer.sentence_modules import longest_input, read_input_settings, read_pooling
from killcord.models.importer.tensors import StoredTensor, Tensor
from killcord.models.importer.wordpiece import WordPiece
from killcord.values.observer import Report

_PREFIX = "bert."
_POSITIONS = "position_embd.weight"
# Two buffers that old checkpoints hold, and a layer that sentence-transformers does not use.
_UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense.weight", "pooler.dense.bias")
# llama.cpp has only the tanh form, which is within 0.0005 of the exact one.
_GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh")


class _BertConfig(Dimensions):
    """The defaults are those of transformers."""

    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Epsilon = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False


class Bert:
    name = "bert"

    def __init__(self, checkpoint: HfCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read_json("config.json", _BertConfig)
        self._check_config()
        self._pooling = read_pooling(checkpoint)
        self._context_length = longest_input(checkpoint, config.max_position_embeddings)
        self._vocabulary = WordPiece(checkpoint, config.vocab_size)
        if read_input_settings(checkpoint).do_lower_case and not self._vocabulary.lowercases:
            raise checkpoint.refusal("its sentence_bert_config.json sets do_lower_case for a cased tokenizer")

    def _check_config(self) -> None:
        config, refusal = self._config, self._checkpoint.refusal
        for architecture in config.architectures or []:
            if architecture != "BertModel":
                raise refusal(f"its architecture is {architecture!r}, not 'BertModel'")
        if config.hidden_act not in _GELUS:
            raise refusal(f"its hidden_act is {config.hidden_act!r}, not 'gelu'")
        if config.position_embedding_type != "absolute":
            raise refusal(
                f"its position_embedding_type is {config.position_embedding_type!r}, not 'absolute'"
            )
        if config.is_decoder:
            raise refusal("it is a decoder (is_decoder)")
        if config.hidden_size % config.num_attention_heads:
            raise refusal("its hidden_size is not a multiple of its num_attention_heads")

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_context_length(self._context_length)
        config.describe_dimensions(writer)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling)
        writer.add_token_type_count(config.type_vocab_size)
        self._vocabulary.describe(writer)

    def ignores(self, stored_name: str) -> bool:
        return stored_name.removeprefix(_PREFIX) in _UNUSED

    def arrange(self, stored: Mapping[str, StoredTensor], report: Report) -> dict[str, Tensor]:
        prefix = _PREFIX if any(name.startswith(_PREFIX) for name in stored) else ""
        tensors = match_tensors(self._checkpoint, stored, self._expected_tensors(prefix))
        # llama.cpp wants as many positions as the context length, and the later ones are never read.
        positions = replace(tensors[_POSITIONS], shape=(self._context_length, self._config.hidden_size))
        return {**tensors, _POSITIONS: positions}

    def _expected_tensors(self, prefix: str) -> Iterator[TensorSpec]:
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size
        for name, gguf_name, rows in (
            ("word_embeddings", "token_embd.weight", config.vocab_size),
            ("position_embeddings", _POSITIONS, config.max_position_embeddings),
            ("token_type_embeddings", "token_types.weight", config.type_vocab_size),
        ):
            yield TensorSpec(f"{prefix}embeddings.{name}.weight", gguf_name, (rows, width))
        norm = TensorSpec("embeddings.LayerNorm", "token_embd_norm", (width,))
        yield from norm.parameters(prefix, "", bias=True)
        modules = (
            TensorSpec("attention.self.query", "attn_q", (width, width)),
            TensorSpec("attention.self.key", "attn_k", (width, width)),
            TensorSpec("attention.self.value", "attn_v", (width, width)),
            TensorSpec("attention.output.dense", "attn_output", (width, width)),
            TensorSpec("attention.output.LayerNorm", "attn_output_norm", (width,)),
            TensorSpec("intermediate.dense", "ffn_up", (inner, width)),
            TensorSpec("output.dense", "ffn_down", (width, inner)),
            TensorSpec("output.LayerNorm", "layer_output_norm", (width,)),
        )
        for layer in range(config.num_hidden_layers):
            for module in modules:
                yield from module.parameters(f"{prefix}encoder.layer.{layer}.", f"blk.{layer}.", bias=True)
