"""Earlier replies, for later ones to guess from."""

from collections import OrderedDict

import numpy as np

from killcord.values.sequence import Sequence

BETWEEN_REPLIES = -1
_LEAD_IN = 3  # of a prompt's last tokens, by which the next reply's start finds this one's
_NAMESPACE_BYTES, _ALL_BYTES = 2**17, 2**22  # four for each token
_OVERHEAD_BYTES = 2**11  # for a namespace's name and bookkeeping


class History:
    """The latest replies of each namespace. The namespaces that have been silent longest go first."""

    def __init__(self) -> None:
        self.size = 0
        self._replies = OrderedDict[str, bytes]()

    def of(self, namespace: str) -> bytes:
        return self._replies.get(namespace, b"")

    def add(self, sequence: Sequence) -> None:
        reply = sequence.tokens[max(0, sequence.prompt_length - _LEAD_IN) :]
        replies = self._take(sequence.namespace) + np.append(reply, np.int32(BETWEEN_REPLIES)).tobytes()
        kept = self._replies[sequence.namespace] = replies[-_NAMESPACE_BYTES:]
        self.size += len(kept) + _OVERHEAD_BYTES
        while self.size > _ALL_BYTES:
            self._take(next(iter(self._replies)))

    def _take(self, namespace: str) -> bytes:
        replies = self._replies.pop(namespace, b"")
        self.size -= len(replies) + _OVERHEAD_BYTES if replies else 0
        return replies
