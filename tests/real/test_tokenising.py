"""A text gets the ids of one call of llama.cpp's tokenizer, whatever its length and the vocabulary."""

import base64
import random
from contextlib import closing

import pytest

import killcord
from killcord.backend.llama.loader import LlamaLoader
from killcord.prompting.encoding import Encoding
from killcord.prompting.stretches import STRETCH
from killcord.testing.random_weights import write_random_model
from real.vocabularies import CHINESE, KINDS, THAI, VISIBLE, write_vocabulary

LENGTH = 3 * STRETCH


def drawn(parts):
    return "".join(random.Random(0).choices(parts, k=LENGTH))[:LENGTH]


VARIED = {
    "Chinese": drawn(CHINESE),
    "Thai": drawn(THAI),
    "base64": base64.b64encode(random.Random(0).randbytes(LENGTH)).decode(),
    "digits": drawn("0123456789"),
    "words": drawn([" the", "ab", "c", " ", "  ", ".\n"]),
    "long words": drawn(["abc" * 20, "abc" * 31, " "]),
    "unknown characters": drawn(["🦙" * 300, "🦙", "ab"]),
}
RUNS = {f"a run of {unit!r}": f"the x{unit * (LENGTH + 1)}b c" for unit in ["a", " ", "-", "0", "的", "ab"]}


def opened(path):
    return closing(LlamaLoader(path).load(killcord.Settings(kv_tokens=512), lambda progress: None))


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    write_vocabulary(folder / "vocabulary.gguf", request.param)
    write_random_model(folder / "model.gguf", "tiny-llama", vocabulary_from=folder / "vocabulary.gguf")
    with opened(folder / "model.gguf") as backend:
        yield backend.tokenizer


@pytest.fixture(scope="module")
def real_tokenizer(smollm):
    with opened(smollm) as backend:
        yield backend.tokenizer


def ids(tokenizer, text, markers=False, add_special=False):
    return list(Encoding(tokenizer, VISIBLE).ids(text, markers=markers, add_special=add_special))


@pytest.mark.parametrize("name", VARIED | RUNS)
def test_a_long_text_gets_the_ids_of_the_whole(tokenizer, name):
    text = (VARIED | RUNS)[name]
    whole = tokenizer.encode(text, "nothing")
    assert ids(tokenizer, text) == whole
    assert Encoding(tokenizer, "").encode(text, lambda count: None).ids.tolist() == [1, *whole]


@pytest.mark.parametrize("name", VARIED | RUNS)
def test_a_long_text_gets_the_ids_of_the_whole_from_a_real_vocabulary(real_tokenizer, name):
    text = (VARIED | RUNS)[name]
    assert ids(real_tokenizer, text) == real_tokenizer.encode(text, "nothing")


@pytest.mark.parametrize("name", VARIED)
def test_the_stretches_of_every_kind_are_bounded_and_leave_no_seam(tokenizer, name, monkeypatch):
    text, encode, lengths = VARIED[name], tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "stretch", STRETCH)
    monkeypatch.setattr(
        tokenizer, "encode", lambda part, after: lengths.append(len(part)) or encode(part, after)
    )
    assert ids(tokenizer, text) == encode(text, "nothing")
    assert max(lengths) == STRETCH
    assert sum(lengths) < 3 * len(text)


def test_a_run_too_long_for_any_stretch_keeps_its_text(tokenizer):
    text = "b" + "-" * 140_001

    def spelled(tokens):
        return b"".join(map(tokenizer.piece, tokens))

    assert spelled(ids(tokenizer, text)) == spelled(tokenizer.encode(text, "nothing"))


def test_characters_are_placed_among_the_tokens_of_every_stretch(real_tokenizer):
    text = VARIED["words"]
    layout = Encoding(real_tokenizer, "").encode(text, lambda count: None)
    at = 0
    for index, token in enumerate(layout.ids):
        assert layout.token_at(at) == index
        at += len(real_tokenizer.piece(token))


def test_a_typed_marker_is_cut_without_a_trace(tokenizer):
    # No token of these vocabularies spans the cut, and "j" merges with as little as "k".
    lookalike = b"".join(map(tokenizer.piece, ids(tokenizer, "the <thinj> ab<thinj><thinj>")))
    typed = ids(tokenizer, "the <think> ab<think><think>")
    assert b"".join(map(tokenizer.piece, typed)) == lookalike.replace(b"j", b"k")
    assert 3 not in typed


def test_special_tokens_go_around_the_text_and_a_bos_is_not_doubled(tokenizer):
    plain = tokenizer.encode("ab", "nothing")
    assert ids(tokenizer, "ab", add_special=True) == [1, *plain, 2]
    assert ids(tokenizer, "<s>ab", markers=True, add_special=True) == [1, *plain, 2]
    assert ids(tokenizer, "", add_special=True) == [1, 2]


def test_equal_ids_are_one_object(real_tokenizer):
    tokens = Encoding(real_tokenizer, "").checked(ids(real_tokenizer, " boat" * STRETCH), "tokens")
    assert tokens[0] > 256
    assert len(set(map(id, tokens))) == 1
