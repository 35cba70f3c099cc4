"""A request, made ready for one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from killcord.chat.budget import ReasoningLimit
from killcord.chat.grammars import Constraint
from killcord.chat.layout import Prompt
from killcord.chat.parsing import Expected


@dataclass(frozen=True, slots=True)
class Prepared:
    prompt: Prompt
    constraint: Constraint | None = None
    reasoning_limit: ReasoningLimit | None = None
    expected: Expected | None = None  # None if all of the reply is its answer
    spellings: Mapping[int, bytes] = field(default_factory=dict)  # of invisible tokens that count as text
