"""One sequence's sampling, in llama.cpp's order: bias, penalties, top-k, top-p, min-p, temperature."""

import math
import random
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from killcord.backend.protocol import SHORTLIST, Logits
from killcord.values.requests import Request, Sampling
from killcord.values.sequence import Tokens


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Sampler:
    def __init__(self, request: Request, sampling: Sampling, choice: int, banned: Collection[int]) -> None:
        self._request = request
        self._sampling = sampling
        self._random = random.Random(None if request.seed is None else f"{request.seed}/{choice}")
        bias = {**request.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased = np.fromiter(bias.keys(), np.intp)
        self._biases = np.fromiter(bias.values(), np.float32)
        self._top_k = 1 if sampling.temperature < 1e-6 else sampling.top_k
        self._largest_drop = np.float32(-math.log(sampling.min_p) if sampling.min_p else math.inf)
        self._penalties: Logits | None = None
        self._generated: set[int] = set()

    def sample(self, logits: Logits, context: Tokens) -> Sample:
        """Choose the token that follows `context`. Overwrites `logits`."""
        logprobs = self.adjust(logits, context)
        return self.settle(self.choose(logits), logits, logprobs)

    def settle(self, token: int, logits: Logits, logprobs: Logits | None) -> Sample:
        wanted = self._request.logprobs
        self._penalise(token, len(logits))
        if logprobs is None:
            return Sample(token)
        best = largest(logprobs, wanted).tolist() if wanted else []
        return Sample(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in best))

    @property
    def shortlist_suffices(self) -> bool:
        """Whether the tokens outside a shortlist can neither be chosen nor matter to what is reported."""
        request = self._request
        penalised = (
            self._sampling.repeat_penalty != 1 or request.presence_penalty or request.frequency_penalty
        )
        if penalised or request.logprobs is not None or (self._biases > 0).any():
            return False
        return 0 < self._top_k <= SHORTLIST - len(self._biased)

    def sample_shortlist(self, logits: Logits, tokens: Tokens) -> Sample:
        """As `sample`, from the logits of these tokens alone."""
        if len(self._biased):
            places, biases = (tokens[:, None] == self._biased).nonzero()
            logits[places] += self._biases[biases]
        return Sample(int(tokens[self.choose(logits)]))

    def adjust(self, logits: Logits, context: Tokens) -> Logits | None:
        """Apply biases and penalties. Gives the logprobs from before them, if they are wanted."""
        logprobs = None if self._request.logprobs is None else _log_softmax(logits)
        if len(self._biased):
            logits[self._biased] += self._biases
        if (penalty := self._sampling.repeat_penalty) != 1 and (window := self._sampling.repeat_window):
            recent = context[-window:] if window > 0 else context
            values = logits[recent]
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)
        if self._penalties is not None:
            logits -= self._penalties
        return logprobs

    def _penalise(self, token: int, vocabulary: int) -> None:
        """Presence and frequency count all that was generated and none of the prompt, as OpenAI's do."""
        presence, frequency = self._request.presence_penalty, self._request.frequency_penalty
        if presence or frequency:
            if self._penalties is None:
                self._penalties = np.zeros(vocabulary, np.float32)
            self._penalties[token] += frequency + (0 if token in self._generated else presence)
            self._generated.add(token)

    def choose(self, logits: Logits) -> int:
        sampling = self._sampling
        if self._top_k == 1:
            token = int(logits.argmax())
            _check_finite(logits[token])
            return token

        # A step leaves the CPU's caches cold, so each kind of numpy call here costs about 10 µs.
        if self._top_k:
            tokens = largest(logits, self._top_k)
            drops = _check_finite(logits[tokens[0]]) - logits[tokens]
            kept = int(drops.searchsorted(self._largest_drop, "right"))
            weights = _running_weights(drops, 1)
            total = weights[-1]
        else:
            drops = _check_finite(logits.max()) - logits
            everything = np.exp(-drops)
            total = everything.sum(dtype=np.float64)
            # Tokens below the second bound weigh less than 1 - top_p together, so none is in the nucleus.
            lightest = max(sampling.min_p, (1 - sampling.top_p) * total / len(logits))
            tokens = np.flatnonzero(everything >= min(lightest, 1.0))
            if sampling.top_p < 1:
                tokens = tokens[drops[tokens].argsort()]
            drops, kept, weights = drops[tokens], len(tokens), everything[tokens].cumsum(dtype=np.float64)

        if sampling.top_p < 1:
            kept = min(kept, int(weights.searchsorted(sampling.top_p * total)) + 1)
        bounds = _running_weights(drops[:kept], sampling.temperature)
        return int(tokens[bounds.searchsorted(self._random.random() * bounds[-1], "right")])


def _running_weights(drops: Logits, temperature: float) -> NDArray[np.float64]:
    """`drops` are distances below the best logit."""
    return np.add.accumulate(np.exp(drops / -temperature), dtype=np.float64)


def _check_finite(best: float) -> float:
    if not math.isfinite(best):
        raise ArithmeticError(f"the model's best logit is {best}")
    return best


def _log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - _check_finite(logits.max())
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


_COLUMNS = 1024


def largest(logits: Logits, k: int) -> NDArray[np.intp]:
    """The indices of the `k` largest logits, largest first. NaN counts as largest.

    Fold the row into a table, and take its column maxima in one SIMD pass. Ties aside, at least k
    entries exceed the (k+1)th largest of those, and seldom many more, so only they need sorting.
    """
    size = len(logits)
    if size <= max(k, _COLUMNS):
        return logits.argsort()[::-1][:k]
    if 4 * k > _COLUMNS:
        maxima = logits.copy()
    else:
        maxima = np.maximum.reduce(logits[: size - size % _COLUMNS].reshape(-1, _COLUMNS))
    maxima.partition(-k - 1)
    floor = maxima[-k - 1]
    found: NDArray[np.intp] = (~(logits <= floor)).nonzero()[0]
    if len(found) < k:
        found = np.append(found, np.flatnonzero(logits == floor)[: k - len(found)])
    return found[logits[found].argsort()[::-1][:k]]
