import json
import random
from contextlib import closing

import llama_cpp
import pytest
from tokenizers import Tokenizer

from models.bert_checkpoints import TOKENS, added_token, amend, tokenizer_file, write_bert
from models.checkpoints import find, metadata, refusal

PARTS = [
    *("boat", "Boat", "stopping", "stopped", "café", "CAFÉ", "cafe\u0301", "ß", "א", "12", "你好。", "🦙"),
    *(" ", "\t", "\r\n", "\xa0", "\0", "\x07", "\u200b", "\ufffd", "'", "$", "##", "—"),
    *("[SEP]", "[sep]", "[MASK]", "[UNK]", "[unused0]"),
]
MODEL = tokenizer_file()["model"]


def sample_texts():
    chance = random.Random(0)
    return ["", "a" * 100, *PARTS, *("".join(chance.choices(PARTS, k=8)) for _ in range(300))]


def with_added(content, **options):
    return {"added_tokens": [added_token(content, len(TOKENS), **options)]}


def with_piece(text):
    return {"model": MODEL | {"vocab": MODEL["vocab"] | {text: len(TOKENS)}}}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("strip_accents", [None, True, False])
@pytest.mark.parametrize("lowercase", [True, False])
def test_ids_are_those_of_the_tokenizers_package(folder, lowercase, strip_accents, version):
    write_bert(folder)
    file = tokenizer_file(lowercase=lowercase, strip_accents=strip_accents)
    original = Tokenizer.from_str(json.dumps(file))
    amend(folder / "tokenizer.json", file if version == "1.0" else json.loads(original.to_str()))
    amend(folder / "tokenizer_config.json", {"do_lower_case": lowercase, "strip_accents": strip_accents})
    expected = original.compile()
    with closing(llama_cpp.Llama(str(find(folder).path), vocab_only=True, verbose=False)) as llama:
        for text in sample_texts():
            assert llama.tokenize(text.encode(), special=True) == expected.encode(text).ids, text


def test_the_longest_word_is_recorded(folder):
    write_bert(folder)
    amend(folder / "tokenizer.json", {"model": MODEL | {"max_input_chars_per_word": 20}})
    assert metadata(find(folder))["killcord.tokenizer.max_word_chars"] == 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "no tokenizer.json"),
        ({"model": {"type": "Unigram"}}, "'Unigram'"),
        ({"model": MODEL | {"unk_token": "<unk>"}}, "'<unk>'"),
        ({"model": MODEL | {"continuing_subword_prefix": ""}}, "subword prefix"),
        ({"normalizer": None}, "not BertNormalizer"),
        (tokenizer_file(clean_text=False), "clean_text"),
        (tokenizer_file(handle_chinese_chars=False), "handle_chinese_chars"),
        (tokenizer_file(lowercase=False), "disagree"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer"),
        ({"post_processor": None}, "wrap"),
        ({"post_processor": {"type": "BertProcessing", "cls": ["", 999], "sep": ["", 1]}}, "wrap"),
        (with_added("<new>", normalized=True), "'<new>'"),
        (with_added("covid"), "'covid'"),
        (with_piece("##▁x"), "start of a word"),
        (with_piece("##[SEP]"), "the same"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_reproduce_is_refused(folder, change, cause):
    write_bert(folder)
    amend(folder / "tokenizer.json", change)
    message = refusal(folder)
    assert cause in message
    assert "GGUF" in message


def test_a_tokenizer_class_of_another_kind_is_refused(folder):
    write_bert(folder)
    amend(folder / "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    assert "'BertJapaneseTokenizer'" in refusal(folder)


def test_lower_casing_before_a_cased_tokenizer_is_refused(folder):
    write_bert(folder)
    amend(folder / "tokenizer.json", tokenizer_file(lowercase=False))
    amend(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    assert metadata(find(folder))["tokenizer.ggml.normalizer.lowercase"] is False
    amend(folder / "sentence_bert_config.json", {"do_lower_case": True})
    assert "do_lower_case" in refusal(folder)
