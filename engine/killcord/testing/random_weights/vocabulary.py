"""The tokenizer of a random model: single bytes, or a copy of another model's."""

from pathlib import Path

from gguf import GGUFReader, GGUFValue, GGUFValueType, GGUFWriter, Keys, TokenType
from gguf.vocab import bytes_to_unicode

from killcord.testing.vocabulary import CHATML

Vocabulary = dict[str, GGUFValue]

_KEYS = Keys.Tokenizer


def byte_vocabulary() -> Vocabulary:
    spelled = bytes_to_unicode()
    markers = ["<|im_start|>", "<|im_end|>"]
    draft = GGUFWriter(None, "")
    draft.add_tokenizer_model("gpt2")
    draft.add_tokenizer_pre("gpt-2")
    draft.add_token_list([spelled[byte] for byte in range(256)] + markers)
    draft.add_token_types([TokenType.NORMAL] * 256 + [TokenType.CONTROL] * len(markers))
    draft.add_token_merges([" ".join(markers)])  # llama.cpp wants a merge, and this one never applies.
    draft.add_bos_token_id(256)  # or llama.cpp takes an ordinary token for it
    draft.add_eos_token_id(257)
    draft.add_add_bos_token(False)
    draft.add_bool("tokenizer.ggml.clean_spaces", False)
    draft.add_chat_template(CHATML)
    return {key: value for key, value in draft.kv_data[0].items() if key.startswith("tokenizer.")}


def read_vocabulary(path: Path) -> Vocabulary:
    fields = GGUFReader(path).fields
    if _KEYS.LIST not in fields:
        raise ValueError(f"{path} holds no vocabulary")
    return {
        key: GGUFValue(field.contents(), *field.types[:2])
        for key, field in fields.items()
        if key.startswith("tokenizer.") and field.types != [GGUFValueType.ARRAY]  # An empty one has no type.
    }


def add_vocabulary(writer: GGUFWriter, vocabulary: Vocabulary, least_tokens: int) -> int:
    """Returns the number of tokens. Fillers are printable, so that each sampled token shows in a stream."""
    own_count = len(vocabulary[_KEYS.LIST].value)
    fillers = [f"[{token}]" for token in range(own_count, least_tokens)]
    padding = {
        _KEYS.LIST: fillers,
        _KEYS.TOKEN_TYPE: [TokenType.NORMAL] * len(fillers),
        _KEYS.SCORES: [0.0] * len(fillers),
    }
    for key, field in vocabulary.items():
        value = field.value + padding[key] if key in padding else field.value
        writer.add_key_value(key, value, field.type, field.sub_type)
    return own_count + len(fillers)
