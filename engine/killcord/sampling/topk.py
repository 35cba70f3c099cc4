"""The largest entries of a row of logits, without sorting or partitioning all of it."""

import numpy as np
from numpy.typing import NDArray

from killcord.backend.protocol import Logits

_COLUMNS = 1024


def largest(logits: Logits, k: int) -> NDArray[np.intp]:
    """The indices of the `k` largest logits, largest first.

    Fold the row into a table. The k largest entries lie in at most k columns, and those are the
    columns with the largest maxima, so only they need a closer look. Column maxima are one SIMD pass.
    """
    size = len(logits)
    if 4 * k > _COLUMNS or size < 4 * _COLUMNS:
        candidates = np.arange(size)
    else:
        folded = size - size % _COLUMNS
        maxima = logits[:folded].reshape(-1, _COLUMNS).max(axis=0)
        columns = maxima.argpartition(-k)[-k:]
        candidates = (np.arange(0, folded, _COLUMNS)[:, None] + columns).ravel()
        if folded < size:
            candidates = np.concatenate([candidates, np.arange(folded, size)])
    values = logits[candidates]
    if k < len(values):
        best = values.argpartition(-k)[-k:]
        candidates, values = candidates[best], values[best]
    return candidates[values.argsort()[::-1]]
