"""One line of tokens that the engine is to compute and extend."""

import numpy as np

from killcord.backend.protocol import Tokens


class Sequence:
    """Has tokens wanted (`length`) and tokens `computed`; every step works on the difference."""

    def __init__(self, prompt: Tokens, max_new_tokens: int) -> None:
        self._buffer = np.empty(len(prompt) + max_new_tokens, np.int32)
        self._buffer[: len(prompt)] = prompt
        self.prompt_length = self.length = len(prompt)
        self.computed = 0
        self.arrival = 0

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def streaming(self) -> bool:
        return self.length > self.prompt_length and self.length == self.computed + 1

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return len(self._buffer) - self.length

    def append(self, token: int) -> None:
        self._buffer[self.length] = token
        self.length += 1
