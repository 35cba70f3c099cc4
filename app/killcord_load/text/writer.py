"""Text and requests of a stated length. The same seed and ruler give the same ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from killcord_load.client.values import Ask, Message
from killcord_load.text import grammar

SHORT_PROMPT_TOKENS = 20  # before the chat template adds its own

_LAST_SENTENCE = range(45, 95)  # the lengths, in characters, that a few draws can match closely
_DRAWS_TO_FIT = 16
_PARAGRAPH_SENTENCES = 6


@dataclass(frozen=True, slots=True)
class Ruler:
    """How one server's tokenizer and chat template count this generator's text."""

    characters_per_token: float
    template_tokens: int


class Writer:
    def __init__(self, seed: str, ruler: Ruler) -> None:
        self.chance = Random(seed)
        self._seed = seed
        self._ruler = ruler

    def fork(self, name: str) -> "Writer":
        """For a task of its own, whose text must not depend on how fast the others draw theirs."""
        return Writer(f"{self._seed}/{name}", self._ruler)

    def prose(self, tokens: int) -> str:
        return self._passage(tokens, grammar.statement)

    def question(self, tokens: int = SHORT_PROMPT_TOKENS) -> str:
        return self._passage(tokens, grammar.request)

    def ask(self, prompt: Sequence[Message], max_tokens: int) -> Ask:
        return Ask(prompt, max_tokens, seed=self.chance.randrange(1, 2**31))

    def short_ask(self, max_tokens: int) -> Ask:
        return self.ask([Message("user", self.question())], max_tokens)

    def long_ask(self, prompt_tokens: int, max_tokens: int) -> Ask:
        """`prompt_tokens` includes the chat template's."""
        text = self.question(prompt_tokens - self._ruler.template_tokens)
        return self.ask([Message("user", text)], max_tokens)

    def _passage(self, tokens: int, last_sentence: Callable[[Random], str]) -> str:
        room = round(tokens * self._ruler.characters_per_token)
        text = ""
        while room - len(text) >= _LAST_SENTENCE.stop:
            sentence = grammar.statement(self.chance)
            sentence += " " if self.chance.randrange(_PARAGRAPH_SENTENCES) else "\n\n"
            if room - len(text) - len(sentence) >= _LAST_SENTENCE.start:
                text += sentence
        endings = [last_sentence(self.chance) for _ in range(_DRAWS_TO_FIT)]
        return text + min(endings, key=lambda ending: abs(room - len(text) - len(ending)))
