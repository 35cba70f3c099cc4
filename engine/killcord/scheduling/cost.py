"""What a step costs on this model and machine, learnt from the steps so far."""

from statistics import median
from typing import NamedTuple

from killcord.backend.protocol import BackendInfo
from killcord.scheduling import tuning

_LEARNING_RATE = 0.7
_GUESSING_STEPS = 8
_FADING = 0.9
_LARGEST_SURPRISE = 4  # a step that was suspended with its process says little about the next


class Load(NamedTuple):
    """What a step's time depends on. A depth is the sum of the positions of the tokens computed."""

    streams: int = 0  # their tokens: one each, but for those that a grammar forces
    stream_depth: float = 0
    prompt_tokens: int = 0
    prompt_depth: float = 0

    @property
    def tokens(self) -> int:
        return self.streams + self.prompt_tokens

    def with_prompt(self, start: int, count: int) -> "Load":
        depth = count * (start + count / 2)
        return Load(self.streams, self.stream_depth, self.prompt_tokens + count, self.prompt_depth + depth)


class StepCost:
    """Seconds as a weighted sum of a `Load`'s terms."""

    def __init__(self, model: BackendInfo) -> None:
        self.overrun = 1.0  # the most by which a recent prompt's step outlasted its forecast
        self._tile = model.tile
        self._rates = [model.guessed_token_seconds * weight for weight in (4, 1, 1, 1 / 700, 1 / 1500)]
        self._steps = 0

    def seconds(self, load: Load) -> float:
        return sum(rate * amount for rate, amount in zip(self._rates, self._terms(load), strict=True))

    def prompt_seconds(self, start: int, count: int) -> float:
        return self.seconds(Load().with_prompt(start, count))

    def stream_seconds(self, load: Load) -> float:
        """Of the same step without its prompts."""
        return self.seconds(Load(load.streams, load.stream_depth)) if load.streams else 0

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
        if load.prompt_tokens and self._steps > _GUESSING_STEPS:
            self.overrun = max(min(error, 2), self.overrun**_FADING)
        scale = error / fine if self._steps <= _GUESSING_STEPS else 1
        self._rates = [
            rate * scale * fine ** (_LEARNING_RATE * rate * amount / expected)
            for rate, amount in zip(self._rates, self._terms(load), strict=True)
        ]

    def _terms(self, load: Load) -> tuple[float, ...]:
        depth = load.stream_depth + load.prompt_depth
        return 1, load.streams, load.prompt_tokens, *((0, depth) if load.tokens >= self._tile else (depth, 0))


class Trials:
    """Compares two ways to shape a step where no forecast can, by timing one right after the other."""

    def __init__(self) -> None:
        self.ratios: dict[int, float] = {}  # the second way's time over the first's, for each size of batch
        self._samples: dict[int, list[float]] = {}
        self._steps = 0

    def is_due(self, size: int) -> bool:
        return len(self._samples.get(size, ())) < tuning.TRIALS

    def add(self, size: int, first_seconds: float, second_seconds: float) -> None:
        if self.is_due(size):
            self._samples.setdefault(size, []).append(second_seconds / max(first_seconds, 1e-9))
            if not self.is_due(size):
                self.ratios[size] = median(self._samples[size])

    def count_step(self) -> None:
        self._steps += 1
        if self._steps % tuning.STEPS_BETWEEN_TRIALS == 0:
            self._samples.clear()
