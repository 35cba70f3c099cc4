"""One suite for the scripted backend and the real one, so that tests on the first say something."""

import threading

import numpy as np
import pytest

from killcord import Settings
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import CROWD, SHORTLIST, Chunk, StepInterrupted
from killcord.testing import ScriptedBackend
from support.placed import PLACED, Placed

SLOTS, POOL = CROWD, 1024
STORY = "The boat left the harbour at dawn, and by noon the wind had turned against it. The crew"
RECIPE = "To bake bread you need flour, water, salt and"


@pytest.fixture(
    scope="module",
    params=[
        "attention",
        "window",
        "recurrent",
        "smollm",
        "tiny-gemma3",
        "tiny-qwen35",
        "tiny-mamba",
        *PLACED,
    ],
)
def loaded(request, tiny_model):
    if request.param == "smollm":
        loader = LlamaLoader(request.getfixturevalue("smollm"))
    elif request.param in PLACED:
        loader = Placed(request.param, request)
    elif request.param.startswith("tiny"):
        loader = LlamaLoader(tiny_model(request.param))
    else:
        loader = ScriptedBackend(memory=request.param, interruptible=True)
    backend = loader.load(Settings(slots=SLOTS, kv_tokens=POOL, device_sampling=True), lambda progress: None)
    yield backend
    backend.close()


@pytest.fixture
def backend(loaded):
    yield loaded
    loaded.set_interrupt(False)
    loaded.clear()


def chunk(sequence_id, tokens, start=0, outputs=1):
    return Chunk(sequence_id, start, np.array(tokens, np.int32), outputs, start + len(tokens))


def encode(backend, text):
    return backend.tokenizer.encode(text, "nothing")


def distance(first, second):
    """Total variation between two rows of logits. Kernels round differently for different batch shapes."""
    p, q = (np.exp(row - row.max()) for row in (first, second))
    return np.abs(p / p.sum() - q / q.sum()).sum() / 2


def test_text_survives_the_tokenizer(backend):
    text = "naïve café 你好 🦙\n\t<|im_end|> x = 1.5"
    tokens = encode(backend, text)
    assert b"".join(map(backend.tokenizer.piece, tokens)).decode() == text
    assert not set(tokens) & {marker.token for marker in backend.tokenizer.markers}


def test_the_end_of_a_turn_is_an_invisible_marker(backend):
    tokenizer = backend.tokenizer
    (end,) = (marker for marker in tokenizer.markers if marker.text == tokenizer.eos_text)
    assert end.token in tokenizer.end_tokens
    assert (end.visible, tokenizer.piece(end.token)) == (False, b"")


def test_there_is_a_row_for_each_chunk_that_wants_one(backend):
    tokens = encode(backend, RECIPE)
    assert backend.step([chunk(0, tokens, outputs=0)]).shape == (0, backend.tokenizer.size)
    logits = backend.step([chunk(1, tokens), chunk(2, tokens, outputs=0), chunk(3, tokens)])
    assert (logits.shape, logits.dtype) == ((2, backend.tokenizer.size), np.float32)
    assert logits.flags.writeable


def test_chunking_and_neighbours_do_not_change_the_logits(backend):
    story, recipe = encode(backend, STORY), encode(backend, RECIPE)
    alone = [backend.step([chunk(index, tokens)])[0].copy() for index, tokens in enumerate((story, recipe))]
    backend.step([chunk(3, story[:7], outputs=0)])
    mixed = backend.step([chunk(3, story[7:], start=7), chunk(2, recipe)])
    assert max(distance(*pair) for pair in zip(alone, mixed, strict=True)) < 0.03
    assert distance(alone[0], mixed[1]) > 0.2


def test_forgetting_empties_a_sequence_and_returns_its_cells(backend):
    expected = backend.step([chunk(0, encode(backend, RECIPE))])[0].copy()
    for _ in range(3):
        backend.forget(0)
        backend.step([chunk(0, [65] * 400)])
    backend.forget(0)
    assert distance(backend.step([chunk(0, encode(backend, RECIPE))])[0], expected) < 0.03


def test_a_fork_goes_on_as_a_cold_run_does_and_leaves_its_source_alone(backend):
    story, ending = encode(backend, STORY * 2), encode(backend, RECIPE)
    cut = len(story) // 2
    cold = [backend.step([chunk(3, story[:cut] + ending)])[0].copy()]
    backend.forget(3)
    cold.append(backend.step([chunk(3, story + ending)])[0].copy())

    backend.step([chunk(0, story[:cut])])
    state = backend.save(0) if backend.info.needs_checkpoints else None
    backend.step([chunk(0, story[cut:], start=cut)])
    backend.fork(0, 1, cut + 1, None)  # parked: only its cells count
    backend.fork(1, 2, cut, state)
    backend.forget(1)
    warm = backend.step([chunk(2, ending, start=cut), chunk(0, ending, start=len(story))])
    assert max(distance(*pair) for pair in zip(cold, warm, strict=True)) < 0.03


def test_the_whole_pool_can_be_used_and_no_more(backend):
    for sequence_id in range(2):
        backend.step([chunk(sequence_id, [65] * (POOL // 2))])
    if not backend.info.needs_checkpoints:  # Recurrent state takes no cells, and windows get some to spare.
        with pytest.raises(RuntimeError):
            backend.step([chunk(2, [65])])


@pytest.mark.parametrize("bad", [chunk(0, [10**7]), chunk(0, [65], start=0), chunk(0, [65] * 600, start=1)])
def test_a_bad_batch_raises_and_the_backend_lives(backend, bad):
    backend.step([chunk(0, [65])])
    with pytest.raises((RuntimeError, ValueError)):
        backend.step([bad])
    assert len(backend.step([chunk(1, [65])])) == 1


def test_an_interrupt_from_another_thread_spares_the_other_sequences(backend):
    if "GPU" in backend.info.description or backend.info.needs_checkpoints:
        pytest.skip("only a step on the CPU, over plain attention, is ever interrupted")
    story = encode(backend, STORY)
    expected = backend.step([chunk(0, story)])[0].copy()
    backend.step([chunk(1, story[:-1])])
    thread = threading.Thread(target=backend.set_interrupt, args=[True])
    thread.start()
    thread.join()
    with pytest.raises(StepInterrupted):
        backend.step([chunk(2, [65] * 300)])
    backend.set_interrupt(False)
    assert distance(backend.step([chunk(1, story[-1:], start=len(story) - 1)])[0], expected) < 0.03


def test_a_shortlist_holds_the_largest_logits_of_the_whole_row(backend):
    def batch(step):
        backend.clear()
        # Of unequal lengths and out of order, so that a recurrent model splits and reorders the batch.
        lengths = {3: 9, 0: 2, 4: 5, backend.info.sequence_ids - 1: 7}
        return step([chunk(i, story[i % 5 :][:length], outputs=i != 4) for i, length in lengths.items()])

    story = encode(backend, STORY)
    assert backend.info.shortlists
    for _ in range(2):  # there and back again
        rows = batch(backend.step).copy()
        logits, tokens = batch(backend.shortlist)
        assert logits.shape == tokens.shape == (3, SHORTLIST)
        assert logits.flags.writeable
        assert all(len(set(row)) == SHORTLIST for row in tokens)
        np.testing.assert_allclose(logits, np.take_along_axis(rows, tokens, 1), atol=1e-3)
        np.testing.assert_allclose(np.sort(logits), np.sort(rows)[:, -SHORTLIST:], atol=1e-3)


def test_a_shortlist_is_for_at_most_one_output_of_a_chunk(backend):
    assert backend.shortlist([chunk(0, [65, 66], outputs=0)]).logits.shape == (0, SHORTLIST)
    with pytest.raises(RuntimeError):
        backend.shortlist([chunk(1, [65, 66], outputs=2)])
    assert len(backend.shortlist([chunk(0, [67], start=2)]).logits) == 1
