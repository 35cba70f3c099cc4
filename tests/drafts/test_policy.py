"""Which guesses are made, and which of them are computed."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord.backend.protocol import DraftTraits, Proposal
from killcord.drafting.costs import Streams
from killcord.drafting.drafter import Drafter
from killcord.drafting.history import History
from killcord.drafting.lookup import Lookup
from killcord.drafting.odds import Odds, lookup_kind
from killcord.values.sequence import Prompt, Sequence

TRAITS = DraftTraits(batch=64, exponent=0.65, mark_ids=range(2))
ALONE = Streams(1, 100)
SOURCE = list(range(100, 300))


def stream(prompt, reply=(), **options):
    sequence = Sequence(Prompt.raw(np.array(prompt, np.int32)), 50_000, **options)
    sequence.admit(0, 0, None)
    grow(sequence, list(reply))
    return sequence


def grow(sequence, tokens):
    sequence.sample(tokens)
    sequence.computed = sequence.length - 1


def guesses(sequence, reply, history=b""):
    """After each token of the reply."""
    finder, made = Lookup(sequence, history), []
    for token in reply:
        grow(sequence, [token])
        found = finder.guess(sequence, 4)
        made.append(found and found[1].tolist())
    return made


@pytest.mark.parametrize(
    ("change", "skipped"),
    [([1], 1), ([1, 2, 3], 1), ([1, 2], 0), ([], 5)],
    ids=["word", "words", "added", "cut"],
)
def test_a_copy_goes_on_from_its_place_after_a_change(change, skipped):
    at = 50 + skipped
    # The token after the change also stands later in the prompt, where a plain search would find it.
    sequence = stream([*SOURCE, SOURCE[at], 7, 7])
    assert guesses(sequence, [*SOURCE[:50], *change, SOURCE[at]])[-1] == SOURCE[at + 1 : at + 5]


@pytest.mark.parametrize("new", [[1], [1, 2, 3], [1, 2, 9]], ids=["word", "words", "a prefix"])
def test_a_change_that_was_made_once_is_expected_again(new):
    sequence = stream([*SOURCE[:30], 9, *SOURCE[30:60], 9, *SOURCE[60:]])
    assert guesses(sequence, [*SOURCE[:30], *new, *SOURCE[30:60]])[-1] == [*new, *SOURCE[60:]][:4]


def test_a_copy_keeps_to_its_place_through_a_stretch_that_stands_twice():
    twice = SOURCE[:30]
    sequence = stream([1, 2, 3, *twice, 4, 5, 6, 7, 0, *twice, 8, 9])
    assert guesses(sequence, [1, 2, 3, *twice])[-1] == [4, 5, 6, 7]


def test_a_guess_ends_with_the_reply_that_it_comes_from():
    history = History()
    for reply in (SOURCE[:6], SOURCE[50:60]):
        history.add(stream([1], reply))
    assert guesses(stream([2]), SOURCE[:4], history.of(""))[-1] == SOURCE[4:6]


@given(*[st.lists(st.sampled_from([0, 1, 256, 65_536]), min_size=1, max_size=40)] * 4)
def test_guesses_are_tokens_of_the_texts_also_where_bytes_match_out_of_step(
    prompt, reply, earlier, prediction
):
    history = History()
    history.add(stream([1], earlier))
    sequence = stream(prompt, prediction=np.array(prediction, np.int32))
    for guess in guesses(sequence, reply, history.of("")):
        assert guess is None or (1 <= len(guess) <= 4 and set(guess) <= {0, 1, 256, 65_536})


def test_the_history_keeps_to_its_bounds_and_drops_the_oldest():
    history = History()
    for index in range(5000):
        history.add(stream([1], [index] * (40_000 if index % 100 == 0 else 3), namespace=str(index)))
        assert history.size <= 4 * 2**20
    assert history.size >= sum(len(history.of(str(index))) for index in range(5000))
    assert (history.of("0"), len(history.of("4900"))) == (b"", 4 * 32_768)


def run(drafter, sequence, slowdown, right, proposing=0.0, steps=60):
    """How many tokens of which source the later steps drafted. `right` is for how many guesses hold."""
    chosen = Counter()
    for step in range(steps):
        drafts = drafter.choose([sequence], ALONE, 1)
        if drafts.to_propose:
            length = drafts.lengths[sequence]
            proposal = Proposal([step] * length, [0.9] * length, sequence.length)
            drafter.take(drafts, {sequence: proposal}, proposing * length)
        length, guess = drafts.lengths[sequence], drafts.guesses.get(sequence)
        tokens = guess.tokens[: min(length + 1, right[guess.source])].tolist() if guess else []
        tokens += [10_000 + step] * (
            len(tokens) <= length and (not tokens or len(tokens) < len(guess.tokens))
        )
        drafter.learn(drafts, slowdown(length), {sequence: tokens})
        repeats = sequence.tokens[0] == 1
        grow(sequence, [1 if repeats else sequence.length + 1000 + at for at in range(len(tokens))])
        chosen[guess.source if length else None, length] += step >= steps // 2
    return chosen.most_common(1)[0][0]


@pytest.mark.parametrize(
    ("right", "slowdown", "length"),
    [
        (999, lambda drafted: 1 + drafted / 50, 63),
        (999, lambda drafted: 1 + drafted, 0),
        (999, lambda drafted: 1 + drafted / 14 if drafted <= 7 else 1.5 * drafted, 7),
        (0, lambda drafted: 1.5 if drafted else 1, 0),
    ],
    ids=["cheap", "linear", "a cliff", "always wrong"],
)
def test_the_length_follows_measured_cost_and_acceptance(right, slowdown, length):
    assert run(Drafter(TRAITS), stream([1] * 100), slowdown, {"context": right})[1] == length


@pytest.mark.parametrize(
    ("prompt", "right", "proposing", "source"),
    [
        ([1] * 100, {"context": 999, "model": 999}, 0.1, "context"),
        ([1] * 100, {"context": 0, "model": 999}, 0.1, "model"),
        (SOURCE, {"context": 0, "model": 0}, 0.1, None),
        (SOURCE, {"context": 0, "model": 999}, 1.5, None),
    ],
    ids=["a lookup is free", "only the model is right", "none is right", "the model is slow"],
)
def test_the_source_follows_them_too(prompt, right, proposing, source):
    drafter = Drafter(replace(TRAITS, proposer="model", proposer_cost=0.2))
    assert run(drafter, stream(prompt), lambda drafted: 1 + drafted / 50, right, proposing)[0] == source


@pytest.mark.parametrize(
    "dearer", [({"rollback": 0}, 100), ({"cell_cost": 1 / 2000}, 4000)], ids=["a rewind", "depth"]
)
def test_drafts_are_shorter_where_a_wrong_guess_costs_more(dearer):
    def lengths(traits, depth):
        drafter = Drafter(replace(TRAITS, **traits))
        sequences = (stream(SOURCE, SOURCE[:matched], seeded=True) for matched in (3, 6, 12, 24))
        return sum(drafter.choose([one], Streams(1, depth), 1).lengths.total() for one in sequences)

    assert lengths(*dearer) < lengths({}, 100)


def test_what_follows_a_wrong_guess_says_nothing_of_the_odds():
    brief, long, kinds = Odds(), Odds(), [lookup_kind("context", 3, "alone")] * 6
    brief.learn(kinds, [True, False])
    long.learn(kinds, [True, False, False, True, False, False])
    assert brief.of(kinds[0]) == long.of(kinds[0]) != kinds[0].prior


@pytest.mark.parametrize("streams", [8, 16])
def test_one_streams_draft_does_not_slow_many_others(streams):
    drafts = Drafter(TRAITS).choose([stream([1] * 100, seeded=True)], Streams(streams, 100), streams)
    assert not (drafts and drafts.lengths.total() > 1)


def test_a_reply_that_parts_from_its_source_soon_stops_paying_for_long_drafts():
    """After a long copy, only two tokens in three are the source's."""
    loose = [token if at % 3 else 1000 + at for at, token in enumerate(SOURCE[60:150])]
    sequence, drafter, wasted = stream(SOURCE, SOURCE[:60], seeded=True), Drafter(TRAITS), 0
    for token in loose:
        drafts = drafter.choose([sequence], ALONE, 1)
        wasted += max(0, drafts.lengths.total() - 2)
        drafter.learn(drafts, 1, {sequence: [token]})
        grow(sequence, [token])
    assert wasted < 60
