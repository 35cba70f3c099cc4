"""What the cache can do for a sequence that is about to start, and why no more."""

from dataclasses import dataclass

from killcord.cache.checkpoints import NEAR, Checkpoints
from killcord.cache.entry import Entry
from killcord.cache.operations import Checkpoint
from killcord.values.events import CacheMatch, CacheReport
from killcord.values.sequence import Prompt


@dataclass(frozen=True, slots=True)
class Offer:
    """`length` tokens can be had from `source` now. If `leader` is about to compute more, it pays to wait."""

    overlaps: dict[Entry, int]
    length: int
    source: Entry | None
    checkpoint: Checkpoint | None
    leader: Entry | None
    promised: int


def make_offer(
    entry: Entry, length: int, overlaps: dict[Entry, int], checkpoints: Checkpoints | None
) -> Offer:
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
    return Offer(overlaps, usable, source if usable else None, checkpoint, leader, promised)


def explain(offer: Offer, prompt: Prompt, step: int) -> tuple[CacheReport, bool]:
    """The report, and whether the prompt branched off the middle of a known one."""
    reached = {other: min(shared, other.reached) for other, shared in offer.overlaps.items()}
    known = max(reached.values(), default=0)
    held = max((min(shared, other.held) for other, shared in offer.overlaps.items()), default=0)
    closest = [other for other, shared in reached.items() if shared == known]
    # Clients often replay a reply a little altered, so a branch inside one counts only if it is far in.
    in_prompt = all(known < other.reply_start for other in closest)
    branched = (
        known > 0
        and all(known < other.reached for other in closest)
        and (in_prompt or known - offer.length >= step)
    )

    match: CacheMatch
    if not known:
        match = "cold"
    elif held < known:
        match = "evicted"
    elif known == len(prompt.tokens):
        match = "whole"
    else:
        match = "extended" if any(other.reached == known for other in closest) else "diverged"
    token = held if match == "evicted" else known
    return CacheReport(match, token, prompt.message_at(token)), branched


def known_length(offer: Offer) -> int:
    return max((min(shared, other.reached) for other, shared in offer.overlaps.items()), default=0)
