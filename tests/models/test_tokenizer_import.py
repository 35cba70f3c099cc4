import json
import random
import re
from contextlib import closing

import llama_cpp
import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from models.checkpoints import CONFIG, find, metadata, refusal, tokenizer_file, write_checkpoint, write_json
from models.tokenizer_files import CORPUS, STYLES, added_token, byte_level, metaspace, split_at, wrap_in


def load_vocabulary(folder):
    return closing(llama_cpp.Llama(str(find(folder).path), vocab_only=True, n_ctx=256, verbose=False))


def sample_texts():
    parts = [*re.findall(r"\w+|\s+|.", CORPUS), "zebra", "<s>", "<|turn|>", "<think>", " ", "\t", "²", "Ω"]
    chance = random.Random(0)
    shuffled = ["".join(chance.choices(parts, k=chance.randint(1, 12))) for _ in range(300)]
    return ["", " ", CORPUS, *CORPUS.splitlines(), *parts, *shuffled]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("style", STYLES)
def test_ids_are_those_of_the_tokenizers_package(folder, style, version):
    file = tokenizer_file(style)
    original = Tokenizer.from_str(json.dumps(file))
    file = file if version == "1.0" else json.loads(original.to_str())
    assert file["version"] == version
    write_checkpoint(folder, tokenizer=file)
    expected = original.compile()
    with load_vocabulary(folder) as llama:
        for text in sample_texts():
            assert llama.tokenize(text.encode(), special=True) == expected.encode(text).ids, text


@pytest.mark.parametrize("style", STYLES)
def test_tokens_spell_the_text_again(folder, style):
    write_checkpoint(folder, tokenizer=tokenizer_file(style))
    with load_vocabulary(folder) as llama:
        assert llama.detokenize(llama.tokenize(CORPUS.encode(), add_bos=False)).decode().lstrip() == CORPUS


def test_kinds_of_tokens(folder):
    file = tokenizer_file("llama-2")
    write_checkpoint(folder, tokenizer=file)
    late = added_token(CONFIG["vocab_size"] - 2, "<|late|>")
    config = {"eos_token": {"content": "</s>"}, "added_tokens_decoder": {late.pop("id"): late}}
    write_json(folder / "tokenizer_config.json", config)
    written = metadata(find(folder))
    kinds = dict(zip(written["tokenizer.ggml.tokens"], written["tokenizer.ggml.token_type"], strict=True))
    assert len(kinds) == CONFIG["vocab_size"]
    assert kinds["<s>"] == kinds["<|turn|>"] == kinds["<|late|>"] == TokenType.CONTROL
    assert kinds["<think>"] == TokenType.USER_DEFINED
    assert kinds["<0x0A>"] == TokenType.BYTE
    assert kinds["a"] == TokenType.NORMAL
    assert written["tokenizer.ggml.token_type"][-1] == TokenType.UNUSED


@pytest.mark.parametrize(("before", "after"), [([], []), (["<s>"], []), (["<s>"], ["</s>"])])
def test_the_post_processor_decides_what_wraps_a_text(folder, before, after):
    file = tokenizer_file("llama-3")
    ids = file["model"]["vocab"]
    file["post_processor"] = {"type": "Sequence", "processors": [byte_level(), wrap_in(before, after, ids)]}
    write_checkpoint(folder, tokenizer=file)
    with load_vocabulary(folder) as llama:
        assert llama.tokenize(b"a") == [ids[token] for token in [*before, "a", *after]]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_every_stated_end_token_ends_generation(folder, file):
    write_checkpoint(folder)
    write_json(folder / file, CONFIG | {"eos_token_id": [300, 2, 301]})
    with load_vocabulary(folder) as llama:
        vocab = llama_cpp.llama_model_get_vocab(llama.model)
        assert [it for it in range(llama.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocab, it)] == [
            2,
            300,
            301,
        ]
        assert llama.token_eos() == 2


def test_special_tokens_map_names_what_the_config_does_not(folder):
    write_checkpoint(folder)
    (folder / "tokenizer_config.json").unlink()
    write_json(folder / "special_tokens_map.json", {"bos_token": "</s>", "eos_token": {"content": "<s>"}})
    with load_vocabulary(folder) as llama:
        assert (llama.token_bos(), llama.token_eos()) == (2, 1)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {}),
        ({"tokenizer_config.json": "a"}, {"": "a"}),
        ({"chat_template.json": "b"}, {"": "b"}),
        ({"tokenizer_config.json": "a", "chat_template.jinja": "ç"}, {"": "ç"}),
        (
            {
                "tokenizer_config.json": [
                    {"name": "tool_use", "template": "t"},
                    {"name": "default", "template": "d"},
                ]
            },
            {"": "d", ".tool_use": "t"},
        ),
        ({"chat_template.jinja": "d", "additional_chat_templates/rag.jinja": "r"}, {"": "d", ".rag": "r"}),
    ],
)
def test_chat_templates(folder, files, expected):
    write_checkpoint(folder)
    for name, template in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = (
            json.dumps({"eos_token": "</s>", "chat_template": template})
            if name.endswith("json")
            else template
        )
        (folder / name).write_text(text, encoding="utf-8-sig")
    written = metadata(find(folder))
    key = re.compile(r"tokenizer\.chat_template(|\..*)")
    assert {found[1]: written[name] for name in written if (found := key.fullmatch(name))} == expected


@pytest.mark.parametrize(
    ("style", "change", "cause"),
    [
        ("gpt-2", lambda it: it["model"].update(type="Unigram"), "'Unigram'"),
        ("gpt-2", lambda it: it["model"].update(ignore_merges=True), "pre-tokenizer"),
        ("gpt-2", lambda it: it["model"].update(end_of_word_suffix="</w>"), "word suffix"),
        ("gpt-2", lambda it: it["model"]["merges"].append("a b c"), "merges"),
        ("gpt-2", lambda it: it.update(version="3.0"), "version"),
        ("gpt-2", lambda it: it.update(normalizer={"type": "NFC"}), "'NFC'"),
        ("gpt-2", lambda it: it.update(pre_tokenizer=split_at(r"\w+")), "pre-tokenizer"),
        ("gpt-2", lambda it: it.update(pre_tokenizer=None), "pre-tokenizer"),
        ("gpt-2", lambda it: it["pre_tokenizer"].update(add_prefix_space=True), "pre-tokenizer"),
        ("llama-3", lambda it: it["pre_tokenizer"]["pretokenizers"].pop(), "pre-tokenizer"),
        ("llama-3", lambda it: it["pre_tokenizer"]["pretokenizers"][0].update(invert=True), "pre-tokenizer"),
        ("gpt-2", lambda it: it.update(decoder={"type": "WordPiece"}), "decoder"),
        ("gpt-2", lambda it: it.update(post_processor={"type": "RobertaProcessing"}), "post-processor"),
        ("gpt-2", lambda it: it.update(post_processor=wrap_in(["a"], [], {"a": 67})), "BOS"),
        ("gpt-2", lambda it: it["added_tokens"][-1].update(rstrip=True), "rstrip"),
        ("gpt-2", lambda it: it["added_tokens"].append(added_token(448, "<pad>")), "vocab_size is 448"),
        ("gpt-2", lambda it: it["added_tokens"].append(added_token(440, "a")), "two ids"),
        ("gpt-2", lambda it: it["added_tokens"].append(added_token(5, "<pad>")), "same id"),
        ("gpt-2", lambda it: it["added_tokens"].append(added_token(440, "a\0")), "cannot hold"),
        ("llama-2", lambda it: it["model"]["merges"].pop(), "lacks the merge"),
        ("llama-2", lambda it: it["model"]["vocab"].pop("<0xFF>"), "lacks some bytes"),
        ("llama-2", lambda it: it["added_tokens"][1].update(normalized=True), "normalizes"),
        ("metaspace first", lambda it: it.update(pre_tokenizer=metaspace("always")), "marks spaces"),
        ("metaspace first", lambda it: it["pre_tokenizer"].update(split=True), "marks spaces"),
        ("metaspace first", lambda it: it["model"]["merges"].append([":", "\n"]), "newlines"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_match_is_refused(folder, style, change, cause):
    file = tokenizer_file(style)
    change(file)
    write_checkpoint(folder, tokenizer=file)
    message = refusal(folder)
    assert cause in message
    assert "Use a GGUF" in message


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer_config.json", {}, "end tokens"),
        ("tokenizer_config.json", {"eos_token": "<gone>"}, "'<gone>'"),
        ("generation_config.json", {"eos_token_id": [2, 3, 4, 5]}, "end tokens"),
        ("generation_config.json", {"eos_token_id": 9000}, "end tokens"),
    ],
)
def test_end_tokens_that_cannot_be_kept_are_refused(folder, file, content, cause):
    write_checkpoint(folder)
    write_json(folder / file, content)
    assert cause in refusal(folder)
