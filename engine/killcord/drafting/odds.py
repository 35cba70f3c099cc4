"""How often each kind of guessed token is right, given that those before it were."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Literal, NamedTuple

from killcord.values.status import DraftSource

Support = Literal["alone", "seconded", "doubted", "revised", "resumed"]

# The longer a match, the likelier that it goes on. These are the odds until others have been seen.
_MATCHES = (0, 4, 6, 12, 24, 48)
_MATCH_ODDS = (0.3, 0.45, 0.7, 0.9, 0.96, 0.98)
# The same by the probability that a proposer gave its token.
CONFIDENCES = (0, 0.2, 0.4, 0.6, 0.8, 0.95)
_CONFIDENCE_ODDS = (0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_PROPOSER_ODDS = 0.75
_FADING = 0.98  # of what was seen, with each guess of its kind
_FORGETTING = 0.998  # of a proposer's record, with each step in which it is not asked


class Kind(NamedTuple):
    source: DraftSource
    prior: float
    support: Support | None = None


def lookup_kind(source: DraftSource, matched: int, support: Support) -> Kind:
    odds = _MATCH_ODDS[bisect_right(_MATCHES, matched) - 1]
    prior = {
        "alone": odds,
        "seconded": 1 - 0.7 * (1 - odds),
        "doubted": odds / 2,
        "revised": 0.85 * odds,
        "resumed": 0.9 * odds,
    }[support]
    return Kind(source, prior, support)


def proposed_kind(source: DraftSource, probability: float | None = None) -> Kind:
    """Without a probability, any token that the proposer is yet to give."""
    if probability is None:
        return Kind(source, _PROPOSER_ODDS)
    return Kind(source, _CONFIDENCE_ODDS[bisect_right(CONFIDENCES, probability) - 1], "alone")


class Odds:
    """One sequence's start from the `general` ones, which learn from all."""

    def __init__(self, general: "Odds | None" = None, prior_misses: float = 2) -> None:
        """A prior counts as guesses with so many wrong, so one miss does not end trust in long runs."""
        self._prior_misses = prior_misses
        self._general = general
        self._seen: dict[Kind, tuple[float, float]] = {}  # the right guesses, and all

    def of(self, kind: Kind) -> float:
        right, count = self._seen.get(kind, (0, 0))
        prior = self._general.of(kind) if self._general else kind.prior
        weight = self._prior_misses / max(1 - prior, 1 - _FADING)
        return (right + weight * prior) / (count + weight)

    def learn(self, kinds: Iterable[Kind], outcomes: Iterable[bool]) -> None:
        """What follows a wrong guess says nothing."""
        for kind, is_right in zip(kinds, outcomes, strict=False):
            right, count = self._seen.get(kind, (0, 0))
            self._seen[kind] = (_FADING * right + is_right, _FADING * count + 1)
            if self._general:
                self._general.learn([kind], [is_right])
            if not is_right:
                return

    def forget_a_little(self, kind: Kind) -> None:
        if seen := self._seen.get(kind):
            self._seen[kind] = (_FORGETTING * seen[0], _FORGETTING * seen[1])
        if self._general:
            self._general.forget_a_little(kind)
