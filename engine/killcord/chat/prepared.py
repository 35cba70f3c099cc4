"""A request, made ready for one model."""

from dataclasses import dataclass

from killcord.chat.layout import Prompt


@dataclass(frozen=True, slots=True)
class Prepared:
    prompt: Prompt
    # llguidance's grammar for the whole reply, reasoning included. It spells markers as plain text.
    grammar: str | None = None
