"""Learns what a step costs on this model and machine, so that steps can be bounded in time."""

import math
from typing import NamedTuple

_LEARNING_RATE = 0.7
_LARGEST_SURPRISE = 4  # a step that was suspended with its process says little about the next


class Load(NamedTuple):
    """What a step's time depends on. A depth is the sum of the positions of the tokens computed."""

    steps: float = 1
    streams: float = 0
    stream_depth: float = 0
    prompt_tokens: float = 0
    prompt_depth: float = 0

    def with_prompt(self, start: int, count: int) -> "Load":
        depth = count * (start + count / 2)
        return self._replace(prompt_tokens=self.prompt_tokens + count, prompt_depth=self.prompt_depth + depth)


class StepCost:
    """Seconds as a weighted sum of a `Load`."""

    def __init__(self, token_seconds: float) -> None:
        self._rates = Load(*(token_seconds * weight for weight in (4, 1, 1 / 1000, 1, 1 / 4000)))

    def seconds(self, load: Load) -> float:
        return sum(rate * amount for rate, amount in zip(self._rates, load, strict=True))

    def prompt_seconds(self, load: Load) -> float:
        return self.seconds(load._replace(steps=0, streams=0, stream_depth=0))

    def prompt_tokens_within(self, seconds: float, start: int) -> int:
        """The inverse of `prompt_seconds`, for one chunk that begins at `start`."""
        seconds = max(seconds, 0)
        linear = self._rates.prompt_tokens + self._rates.prompt_depth * start
        return int(2 * seconds / (linear + math.sqrt(linear**2 + 2 * self._rates.prompt_depth * seconds)))

    def learn(self, load: Load, seconds: float) -> None:
        """Scale each rate by the error, in proportion to its share of the forecast.

        Unlike a least-squares fit, this cannot turn a rate negative when most steps look alike.
        """
        expected = self.seconds(load)
        error = min(max(seconds, 1e-6) / expected, _LARGEST_SURPRISE)
        # A gross error, as after the first guess, is one of scale, and concerns every rate alike.
        fine = min(max(error, 1 / 2), 2)
        self._rates = Load(
            *(
                rate * (error / fine) * fine ** (_LEARNING_RATE * rate * amount / expected)
                for rate, amount in zip(self._rates, load, strict=True)
            )
        )
