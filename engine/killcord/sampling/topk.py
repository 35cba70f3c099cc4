"""The largest entries of a row of logits, without sorting or partitioning all of it."""

import numpy as np
from numpy.typing import NDArray

from killcord.backend.protocol import Logits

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
