"""Picks each stream's source of guesses, and how many of them a step computes ahead.

Each is checked against what the sampler then draws, so the output's distribution is unchanged.
"""

from collections import Counter, abc
from dataclasses import dataclass, field
from itertools import repeat
from operator import itemgetter
from weakref import WeakKeyDictionary

import numpy as np

from killcord.backend.protocol import CROWD, LONGEST_PROPOSAL, DraftTraits, Proposal
from killcord.drafting.costs import GuessedCosts, MeasuredCosts, Streams
from killcord.drafting.history import History
from killcord.drafting.lookup import Lookup
from killcord.drafting.odds import CONFIDENCES, Kind, Odds, proposed_kind
from killcord.values.sequence import NO_TOKENS, Sequence, Tokens
from killcord.values.status import DraftSource

_BATCHES = (2, 3, 4, 8, 16, 32, 64, 128)
_HOPELESS = 0.05
_LEAST_GAIN = 1.1
_WORTH_GOING_ON = 0.3  # the odds of a proposed token, below which none is proposed after it
_LEAST_HORIZON = 128  # tokens that a reply is expected to go on for


@dataclass(slots=True)
class Guess:
    source: DraftSource
    tokens: Tokens  # none while a proposer is yet to be asked
    kinds: list[Kind] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that the first, the first two, and so on are right

    def rated(self, kinds: abc.Iterable[Kind], odds: Odds) -> "Guess":
        chance = 1.0
        for kind in kinds:
            self.kinds.append(kind)
            if (chance := chance * odds.of(kind)) <= _HOPELESS:
                break
            self.chances.append(chance)
        return self


@dataclass(slots=True)
class Drafts:
    """For one step. Guesses that are not computed still show how good they are."""

    streams: Streams
    tokens: int  # without the drafts
    guesses: dict[Sequence, Guess] = field(default_factory=dict)
    lengths: Counter[Sequence] = field(default_factory=Counter)
    slowdown: float = 1
    gain: float = _LEAST_GAIN

    @property
    def to_propose(self) -> list[Sequence]:
        return [sequence for sequence in self.lengths if not len(self.guesses[sequence].tokens)]


@dataclass(slots=True)
class _Track:
    lookup: Lookup
    odds: Odds
    followed: int | None  # how far the proposer is thought to have got; None once it has had no room


class Drafter:
    """A seeded sequence must have the same batches in every run, since their shape changes how logits round.
    So it draws on nothing that was timed, or learnt from other sequences."""

    def __init__(self, traits: DraftTraits) -> None:
        self.history = History()
        self._traits = traits
        self._guessed, self._measured = GuessedCosts(traits), MeasuredCosts(traits)
        self._general = Odds(prior_misses=0.5)
        self._records = WeakKeyDictionary[Sequence, _Track]()

    def choose(self, ready: abc.Collection[Sequence], streams: Streams, tokens: int) -> Drafts | None:
        """For those of a step's streams that are `ready` to sample. A crowd fills a batch by itself."""
        if streams.number >= CROWD:
            return None
        drafts, most = Drafts(streams, tokens), self._traits.batch - tokens
        for sequence in ready:
            record = self._record(sequence)
            if found := record.lookup.guess(sequence, min(most, sequence.room - 1)) if most > 0 else None:
                drafts.guesses[sequence] = Guess(*found[:2]).rated(found[2], record.odds)
        self._size(drafts)
        if source := self._traits.proposer:
            proposed = Drafts(streams, tokens, dict(drafts.guesses))
            for sequence in ready:
                guess, looked_up = self._to_propose(sequence, source), drafts.guesses.get(sequence)
                if not looked_up or sum(looked_up.chances) < sum(guess.chances):
                    proposed.guesses[sequence] = guess
            if self._size(proposed).gain > drafts.gain:
                return proposed
            for sequence in ready:
                self._record(sequence).odds.forget_a_little(proposed_kind(source))
        return drafts

    def is_followed(self, prompt: Sequence) -> bool:
        """Whether the proposer is likely to be asked about its reply, and so should compute it too."""
        if not (prompt.may_draft and (source := self._traits.proposer)):
            return False
        drafts = Drafts(Streams(1, prompt.length), 1, {prompt: self._to_propose(prompt, source)})
        return bool(self._size(drafts, even_unmeasured=True).lengths)

    def least_confidence(self, sequence: Sequence, source: DraftSource) -> float:
        odds = self._record(sequence).odds
        return next((low for low in CONFIDENCES if odds.of(proposed_kind(source, low)) >= _WORTH_GOING_ON), 1)

    def take(self, drafts: Drafts, proposals: abc.Mapping[Sequence, Proposal], seconds: float) -> None:
        """Sizes the drafts again, and makes none longer."""
        if not any(proposal.caught_up for proposal in proposals.values()):
            rounds = max(len(proposal.tokens) for proposal in proposals.values())
            if rounds:
                self._measured.learn_proposing(drafts.streams, seconds / rounds)
        for sequence, guess in drafts.guesses.items():
            if proposal := proposals.get(sequence):
                record = self._record(sequence)
                is_current = sequence.seeded and proposal.reached is not None  # since it was waited for
                record.followed = sequence.length if is_current else proposal.reached
                kinds = (proposed_kind(guess.source, probability) for probability in proposal.probabilities)
                guess = Guess(guess.source, np.array(proposal.tokens, np.int32)).rated(kinds, record.odds)
                drafts.guesses[sequence] = guess
            del guess.chances[drafts.lengths[sequence] :]
        drafts.gain, drafts.slowdown, drafts.lengths = 1, 1, Counter()
        self._size(drafts)

    def learn(self, drafts: Drafts, seconds: float, sampled: abc.Mapping[Sequence, list[int]]) -> None:
        if drafts.lengths:
            self._measured.learn_drafted(drafts.streams, drafts.tokens + drafts.lengths.total(), seconds)
        elif drafts.tokens == drafts.streams.number:
            self._measured.learn_plain(drafts.streams, seconds)
        for sequence, guess in drafts.guesses.items():
            outcomes = [
                a == b for a, b in zip(sampled.get(sequence, ()), guess.tokens.tolist(), strict=False)
            ]
            odds = self._record(sequence).odds
            odds.learn(guess.kinds, outcomes)
            if guess.source == self._traits.proposer:
                odds.learn(repeat(proposed_kind(guess.source)), outcomes)

    def remember(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        if sequence.generated and not sequence.is_private:
            self.history.add(sequence)

    def needs_mark(self, streams: Streams, tokens: int) -> bool:
        """Whether a chunk of so many tokens can be taken back only as a whole."""
        rollback = self._traits.rollback
        return rollback is not None and (streams.number > 1 or tokens > rollback + 1)

    def _record(self, sequence: Sequence) -> _Track:
        if (record := self._records.get(sequence)) is None:
            lookup = Lookup(sequence, b"" if sequence.seeded else self.history.of(sequence.namespace))
            odds = Odds(None if sequence.seeded else self._general)
            record = self._records[sequence] = _Track(lookup, odds, sequence.prompt_length)
        return record

    def _to_propose(self, sequence: Sequence, source: DraftSource) -> Guess:
        record = self._record(sequence)
        most = 0 if record.followed is None else min(LONGEST_PROPOSAL, sequence.room - 1)
        return Guess(source, NO_TOKENS).rated(repeat(proposed_kind(source), most), record.odds)

    def _size(self, drafts: Drafts, *, even_unmeasured: bool = False) -> Drafts:
        """Gives them the lengths that gain most, if any gain more than they do now."""
        guesses = [(sequence, guess) for sequence, guess in drafts.guesses.items() if guess.chances]
        is_seeded = any(sequence.seeded for sequence, _ in guesses)
        if not (guesses and (is_seeded or even_unmeasured or self._measured.is_known(drafts.streams))):
            return drafts
        if self._traits.rollback is not None:
            guesses.sort(key=lambda item: -sum(item[1].chances))
            del guesses[len(self._traits.mark_ids) :]
        candidates = [(chance, sequence) for sequence, guess in guesses for chance in guess.chances]
        candidates.sort(key=itemgetter(0), reverse=True)
        costs = self._guessed if is_seeded else self._measured
        most = min(self._traits.batch, drafts.tokens + len(candidates))
        for size in sorted({min(size, most) for size in _BATCHES}):
            if size > drafts.tokens:
                lengths = Counter(map(itemgetter(1), candidates[: size - drafts.tokens]))
                slowdown = costs.slowdown(drafts.streams, size) - costs.slowdown(
                    drafts.streams, drafts.tokens
                )
                cost = 1 + max(0, slowdown) + self._other_costs(drafts, lengths, costs)
                if (gain := _speed_up(drafts, lengths) / cost) > drafts.gain:
                    drafts.gain, drafts.lengths, drafts.slowdown = gain, lengths, 1 + max(0, slowdown)
        return drafts

    def _other_costs(self, drafts: Drafts, lengths: Counter[Sequence], costs: GuessedCosts) -> float:
        """Of proposing, and of computing right guesses again after a wrong one took them back too."""
        streams, cost, rounds = drafts.streams, 0.0, 0
        for sequence, length in lengths.items():
            guess = drafts.guesses[sequence]
            chances, pending = guess.chances[:length], sequence.pending if sequence.state == "decode" else 1
            if self.needs_mark(streams, pending + length) and (risk := 1 - chances[-1]):
                again = pending + (sum(chances) - length * chances[-1]) / risk
                cost += risk * (costs.slowdown(streams, streams.number + again) - 1)
            if not len(guess.tokens):
                rounds = max(rounds, length)
                behind = max(1, sequence.length - (self._record(sequence).followed or 0))
                horizon = min(sequence.room, max(_LEAST_HORIZON, sequence.generated))
                cost += costs.proposing() * (costs.slowdown(Streams(1, 0), behind) - 1) / horizon
        return cost + rounds * costs.proposing()


def _speed_up(drafts: Drafts, lengths: Counter[Sequence]) -> float:
    """Of the mean time for a token, so that one stream's long draft cannot pay for slowing all the others."""
    expected = (1 + sum(drafts.guesses[sequence].chances[:length]) for sequence, length in lengths.items())
    streams = drafts.streams.number
    return streams / (streams - len(lengths) + sum(1 / tokens for tokens in expected))
