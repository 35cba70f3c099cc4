"""The memory that what clients have sent may take, all together."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Budget:
    limit: int
    held: int = 0


class Share:
    """What one body, or one connection's unparsed input, holds of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0

    def resize(self, size: int) -> None:
        self._budget.held += size - self._size
        self._size = size

    def leaves_free(self, size: int) -> bool:
        return self._budget.limit - self._budget.held >= size
