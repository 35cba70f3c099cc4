"""Random models, as llama.cpp itself sees them."""

import math
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from killcord.testing.random_weights import QUANTS, SHAPES, write_random_model
from real.numpy_head import head_guesses, weights_of

PROMPT = np.random.default_rng(0).integers(256, size=300).tolist()
each_tiny_shape = pytest.mark.parametrize("shape", [name for name in SHAPES if name.startswith("tiny-")])


@pytest.fixture
def write(tmp_path):
    path = tmp_path / "model.gguf"

    def write(shape, **options):
        write_random_model(path, shape, **options)
        return path

    yield write
    path.unlink(missing_ok=True)


def opened(path, **options):
    return closing(llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options))


def last_logits(path, tokens, batch=512):
    with opened(path, n_batch=batch) as model:
        model.eval(tokens)
        row = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(row, (model.n_vocab(),)).copy()


def distance(first, second):
    return np.abs(first - second).max()


@each_tiny_shape
@pytest.mark.parametrize("back", [20, 200])
def test_one_wrong_token_moves_the_logits_far_more_than_rounding(write, shape, back):
    path = write(shape)
    changed = list(PROMPT)
    changed[-1 - back] ^= 1
    logits = last_logits(path, PROMPT)
    rounding = distance(logits, last_logits(path, PROMPT, batch=7))
    assert distance(logits, last_logits(path, changed)) > max(0.02, 10 * rounding)


@pytest.mark.parametrize(
    ("shape", "window", "hybrid", "recurrent"),
    [
        ("tiny-llama", 0, False, False),
        ("tiny-gemma3", 32, False, False),
        ("tiny-gemma4", 32, False, False),
        ("tiny-qwen35", 0, True, False),
        ("tiny-qwen35-mtp", 0, True, False),
        ("tiny-mamba", 0, False, True),
    ],
)
def test_each_tiny_shape_has_its_kind_of_memory(write, shape, window, hybrid, recurrent):
    with opened(write(shape)) as model:
        assert llama_cpp.llama_model_n_swa(model.model) == window
        assert llama_cpp.llama_model_is_hybrid(model.model) == hybrid
        assert llama_cpp.llama_model_is_recurrent(model.model) == recurrent


@each_tiny_shape
def test_every_quant_holds_the_same_weights(write, shape):
    logits = {quant: last_logits(write(shape, quant=quant), PROMPT[:8]) for quant in QUANTS}
    exact = logits.pop("F32")
    for quant, rounded in logits.items():
        assert distance(exact, rounded) > 0, quant
        assert np.corrcoef(exact, rounded)[0, 1] > 0.7, quant


@pytest.mark.parametrize("seed", [0, 1])
def test_the_mtp_head_is_often_right_and_heeds_its_hidden_states_and_cells(write, seed):
    path, tokens = write("tiny-qwen35-mtp", seed=seed), PROMPT[:10]
    with opened(path, logits_all=True) as model:
        while len(tokens) < 200:
            model.eval(tokens[model.n_tokens :])
            tokens.append(int(model.scores[model.n_tokens - 1].argmax()))
        tokens.pop()
        logits = model.scores[: len(tokens)]
    assert len(set(tokens[-50:])) > 10

    weights = weights_of(path)
    states = np.linalg.lstsq(weights["output.weight"], logits.T)[0].T
    states_before = np.vstack([np.zeros_like(states[0]), states[:-1]])
    guesses = head_guesses(weights, tokens, states_before)
    assert 0.5 < np.mean(guesses == logits.argmax(-1)) < 0.9
    assert np.mean(guesses != head_guesses(weights, tokens, states)) > 0.2
    assert np.mean(guesses != head_guesses(weights, tokens, states_before, cells_seen=8)) > 0.15


def test_a_head_apart_has_the_weights_of_the_head_inside(write, tmp_path):
    whole = weights_of(write("tiny-qwen35-mtp"))
    trunk, head = (
        weights_of(write("tiny-qwen35-mtp", head_apart=True)),
        weights_of(tmp_path / "mtp-model.gguf"),
    )
    assert trunk.keys() == {name for name in whole if not name.startswith("blk.4.")}
    assert head.keys() == whole.keys() - {name for name in trunk if name.startswith("blk.")}
    assert all(np.array_equal(whole[name], values) for part in (trunk, head) for name, values in part.items())


def test_gemma_4_always_has_its_head_beside_it(write, tmp_path):
    write("tiny-gemma4")
    head = GGUFReader(tmp_path / "mtp-model.gguf")
    assert head.fields["general.architecture"].contents() == "gemma4-assistant"


def test_the_seed_decides_the_file(write):
    first, again, other = (write("tiny-llama", seed=seed).read_bytes() for seed in (1, 1, 2))
    assert first == again != other


def test_every_byte_is_its_own_token(write):
    text = (bytes(range(128)).decode() + "it 's  naïve , 日本").encode()
    with opened(write("tiny-llama")) as model:
        assert model.n_vocab() == 258
        assert model.tokenize(text) == list(text)
        assert model.detokenize(list(range(256))) == bytes(range(256))
        assert model.tokenize(b"<|im_start|>a<|im_end|>", special=True) == [256, 97, model.token_eos()]
        assert "<|im_start|>" in model.metadata["tokenizer.chat_template"]


def test_a_copied_vocabulary_is_padded_with_printable_tokens(write, smollm):
    text = b"<|im_start|>It's 12:30,  isn't it?\n"
    path = write("wide-vocabulary", vocabulary_from=smollm, quant="Q4_0")
    with opened(path, vocab_only=True) as model, opened(smollm, vocab_only=True) as source:
        assert model.n_vocab() == 151_936
        assert model.tokenize(text, special=True) == source.tokenize(text, special=True)
        assert model.token_eos() == source.token_eos()
        assert model.metadata["tokenizer.chat_template"] == source.metadata["tokenizer.chat_template"]
        assert model.detokenize([49_152, 151_935]) == b"[49152][151935]"
    assert np.isfinite(last_logits(path, PROMPT[:4])).all()


def test_the_hybrid_for_benchmarks_has_its_size_of_state(write):
    with opened(write("hybrid-93m", quant="Q4_0")) as model:
        model.eval(PROMPT[:4])
        size = llama_cpp.llama_state_seq_get_size_ext(
            model.ctx, 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        )
    assert size == pytest.approx(3.4e6, rel=0.02)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("hybrid-93m", 93e6), ("window-93m", 93e6), ("llama-1b", 1.236e9), ("qwen3-4b", 4.022e9)],
)
def test_benchmark_shapes_have_their_number_of_weights(name, weights):
    tensors = SHAPES[name].tensors(SHAPES[name].least_tokens)
    assert sum(math.prod(tensor.shape) for tensor in tensors.values()) == pytest.approx(weights, rel=0.002)


def test_bad_arguments_write_nothing(tmp_path):
    path, wordless = tmp_path / "model.gguf", tmp_path / "wordless.gguf"
    with closing(GGUFWriter(wordless, "llama")) as writer:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    with pytest.raises(ValueError, match="tiny-llama"):
        write_random_model(path, "huge")
    with pytest.raises(ValueError, match="Q8_0"):
        write_random_model(path, "tiny-llama", quant="Q4_K_M")
    with pytest.raises(ValueError, match="no MTP head"):
        write_random_model(path, "tiny-llama", head_apart=True)
    with pytest.raises(ValueError, match="no vocabulary"):
        write_random_model(path, "tiny-llama", vocabulary_from=wordless)
    assert not path.exists()
