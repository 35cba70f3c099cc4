"""A request, made ready for one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from killcord.grammar.constraints import Constraint
from killcord.parsing.parser import Expected
from killcord.prompting.budget import ReasoningLimit
from killcord.values.sequence import Prompt


@dataclass(frozen=True, slots=True)
class Prepared:
    prompt: Prompt
    constraint: Constraint | None = None
    reasoning_limit: ReasoningLimit | None = None
    expected: Expected | None = None  # None if all of the reply is its answer
    spellings: Mapping[int, bytes] = field(default_factory=dict)  # of invisible tokens that count as text
