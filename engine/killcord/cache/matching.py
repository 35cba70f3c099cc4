"""What the cache can do for a sequence that is about to start, and why no more."""

from dataclasses import dataclass

from killcord.cache.checkpoints import NEAR, Checkpoints
from killcord.cache.operations import Checkpoint
from killcord.cache.tiers import Stored
from killcord.cache.tree import Entry
from killcord.values.events import CacheMatch, CacheReport
from killcord.values.sequence import Prompt


@dataclass(frozen=True, slots=True)
class Match:
    """`length` tokens need not be computed. If `leader` is about to compute more, it pays to wait."""

    overlaps: dict[Entry, int]
    length: int
    source: Entry | None
    cells: int  # that `source` has. Without a checkpoint at their end, not all are of use.
    checkpoint: Checkpoint | None
    leader: Entry | None
    promised: int
    stored: Stored | None = None
    waits: bool = False  # for what is stored to arrive

    @property
    def shared(self) -> int:
        """Of the `length`, those that come from `source`."""
        return self.stored.start if self.stored else self.length

    @property
    def known(self) -> int:
        """The most of it that was ever computed."""
        reached = (min(shared, other.reached) for other, shared in self.overlaps.items())
        return max([self.stored.known if self.stored else 0, *reached])


def best_match(
    entry: Entry, length: int, overlaps: dict[Entry, int], checkpoints: Checkpoints | None
) -> Match:
    limit = length - 1  # the last token is always computed, for its logits
    source, best = None, (0, True)
    leader, promised = None, 0
    for other, shared in overlaps.items():
        if (
            other.held > 0
            and (candidate := (min(shared, other.held, limit), other.state == "running")) > best
        ):
            source, best = other, candidate
        if other.state == "running" and (coming := min(shared, limit)) > other.held:
            if checkpoints:
                coming = max((stop for stop in other.stops if stop <= coming), default=0)
            if coming > promised:
                leader, promised = other, coming
    usable, checkpoint = best[0], None
    if checkpoints:
        checkpoint = checkpoints.latest(entry, usable)
        usable = checkpoint.position if checkpoint else 0
    # A few tokens are not worth a wait, unless they are all there is: then a crowd of twins is waiting.
    if leader and promised - usable < (1 if overlaps[leader] >= length else NEAR):
        leader = None
    return Match(overlaps, usable, source, best[0], checkpoint, leader, promised)


def explain(match: Match, prompt: Prompt, step: int) -> tuple[CacheReport, bool]:
    """The report, and whether the prompt branched off the middle of a known one."""
    known, stored = match.known, match.stored
    held = max([stored.known if stored else 0, *(min(n, other.held) for other, n in match.overlaps.items())])
    closest = [other for other, shared in match.overlaps.items() if min(shared, other.reached) == known]
    # Clients often replay a reply a little altered, so a branch inside one counts only if it is far in.
    in_prompt = all(known < other.reply_start for other in closest)
    at_an_end = any(other.reached == known for other in closest) or bool(stored and stored.is_extended)
    branched = known > 0 and not at_an_end and (in_prompt or known - match.length >= step)

    kind: CacheMatch
    if not known:
        kind = "cold"
    elif held < known:
        kind = "evicted"
    elif known == len(prompt.tokens):
        kind = "whole"
    else:
        kind = "extended" if at_an_end else "diverged"
    token = held if kind == "evicted" else known
    tier = stored.tier if stored else "pool"
    return CacheReport(kind, token, prompt.message_at(token), tier if match.length else None), branched
