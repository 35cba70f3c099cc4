"""Prompts that are cheap to make by the hundred, and that no cache has seen."""

from random import Random

from killcord_load.client.values import Ask, Message
from killcord_load.text.writer import Ruler, Writer

_SPARE_TOKENS = 2000
_REQUEST = "\nContinue at length."


class Prompts:
    """Each is a number of its own, then a cutting from one long text."""

    def __init__(self, seed: int, ruler: Ruler, most_tokens: int) -> None:
        self._ruler = ruler
        self._text = Writer(f"{seed}/prompts", ruler).prose(most_tokens + _SPARE_TOKENS)

    def ask(self, chance: Random, prompt_tokens: int, max_tokens: int) -> Ask:
        """`prompt_tokens` includes the chat template's. The number and the request are never cut."""
        seed = chance.randrange(1, 2**31)
        opening = f"{seed} "
        characters = round((prompt_tokens - self._ruler.template_tokens) * self._ruler.characters_per_token)
        length = max(0, characters - len(opening) - len(_REQUEST))
        start = int(chance.random() * (len(self._text) - length))
        return Ask(
            [Message("user", opening + self._text[start : start + length] + _REQUEST)], max_tokens, seed
        )
