"""Holds one choice to its grammar and its reasoning budget."""

from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher

from killcord.backend.protocol import Logits

Watch = Callable[[int], Sequence[int]]  # takes each token, and answers with those that must follow


class Guide:
    def __init__(self, matcher: LLMatcher | None, watch: Watch | None, end_token: int, skips: bool) -> None:
        """With `skips`, tokens that the grammar leaves no choice about are not sampled."""
        self._matcher = matcher
        self._watch = watch
        self._end_token = end_token
        self._skips = skips

    def allows(self, token: int) -> bool:
        return self._matcher is None or self._matcher.validate_tokens([token]) == 1

    def mask(self, logits: Logits) -> None:
        assert self._matcher
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        logits[bits[: len(logits)] == 0] = -np.inf

    def after(self, token: int) -> list[int]:
        """Take a sampled token, and give those that are certain to follow it."""
        forced = list(self._watch(token)) if self._watch else []
        if (matcher := self._matcher) is not None:
            matcher.consume_tokens([token, *forced])
            if self._skips and not matcher.is_stopped():
                certain = matcher.compute_ff_tokens()
                matcher.consume_tokens(certain)
                forced += certain
            self._check()
        if self._watch:
            for follower in forced:
                self._watch(follower)
        return [*forced, self._end_token] if matcher is not None and matcher.is_stopped() else forced

    def _check(self) -> None:
        if self._matcher and self._matcher.is_error():
            raise RuntimeError(
                f"the grammar could not be followed: {self._matcher.get_error().splitlines()[0]}"
            )
