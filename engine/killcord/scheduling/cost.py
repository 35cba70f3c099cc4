"""Learns what a step costs on this model and machine, so that steps can be bounded in time."""

from typing import NamedTuple

# From this many tokens in a batch, llama.cpp's CPU attention works in tiles of this many. That is
# about twice as fast, and a tile that is begun costs nearly as much as a full one.
TILE = 64

_LEARNING_RATE = 0.7
_GUESSING_STEPS = 8
_LARGEST_SURPRISE = 4  # a step that was suspended with its process says little about the next


class Load(NamedTuple):
    """What a step's time depends on. A depth is the sum of the positions of the tokens computed."""

    streams: int = 0
    stream_depth: float = 0
    prompt_tokens: int = 0
    prompt_depth: float = 0

    @property
    def tokens(self) -> int:
        return self.streams + self.prompt_tokens

    def with_prompt(self, start: int, count: int) -> "Load":
        depth = count * (start + count / 2)
        return Load(self.streams, self.stream_depth, self.prompt_tokens + count, self.prompt_depth + depth)

    def terms(self) -> tuple[float, ...]:
        depth = self.stream_depth + self.prompt_depth
        return 1, self.streams, self.prompt_tokens, *((0, depth) if self.tokens >= TILE else (depth, 0))


class StepCost:
    """Seconds as a weighted sum of a `Load`'s terms."""

    def __init__(self, token_seconds: float) -> None:
        self._rates = [token_seconds * weight for weight in (4, 1, 1, 1 / 700, 1 / 1500)]
        self._steps = 0

    def seconds(self, load: Load) -> float:
        return sum(rate * amount for rate, amount in zip(self._rates, load.terms(), strict=True))

    def learn(self, load: Load, seconds: float) -> None:
        """Scale each rate by the error, in proportion to its share of the forecast.

        Unlike a least-squares fit, this cannot turn a rate negative when most steps look alike.
        """
        expected = self.seconds(load)
        error = min(max(seconds, 1e-6) / expected, _LARGEST_SURPRISE)
        fine = min(max(error, 1 / 2), 2)
        # A gross error in the first guess is one of scale, and concerns every rate alike. A later one
        # is a neighbour's doing, and scaling by those would wear down the rates that are seldom used.
        self._steps += 1
        scale = error / fine if self._steps <= _GUESSING_STEPS else 1
        self._rates = [
            rate * scale * fine ** (_LEARNING_RATE * rate * amount / expected)
            for rate, amount in zip(self._rates, load.terms(), strict=True)
        ]
