"""Text and requests of a stated length. The same seed and scale give the same ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from killcord_load.client.client import Client
from killcord_load.client.errors import RequestFailed
from killcord_load.client.values import ChatMessage, Query
from killcord_load.text import grammar

SHORT_PROMPT_TOKENS = 20  # before the chat template adds its own

_LAST_SENTENCE = range(45, 95)  # the lengths, in characters, that a few draws can match closely
_DRAWS_TO_FIT = 16
_PARAGRAPH_SENTENCES = 6
# Several small samples, since one large one would not fit a small context.
_SAMPLES = 4
_SAMPLE_CHARACTERS = 1500


@dataclass(frozen=True, slots=True)
class TokenScale:
    """How one server's tokenizer and chat template count this generator's text."""

    characters_per_token: float
    template_tokens: int


class Writer:
    def __init__(self, seed: str, scale: TokenScale) -> None:
        self.rng = Random(seed)
        self._seed = seed
        self._scale = scale

    def fork(self, name: str) -> "Writer":
        """For a task of its own, whose text must not depend on how fast the others draw theirs."""
        return type(self)(f"{self._seed}/{name}", self._scale)

    def prose(self, tokens: int) -> str:
        return self._passage(tokens, grammar.statement)

    def question(self, tokens: int = SHORT_PROMPT_TOKENS) -> str:
        return self._passage(tokens, grammar.request)

    def query(self, prompt: Sequence[ChatMessage], max_tokens: int) -> Query:
        return self.seeded(Query(prompt, max_tokens))

    def seeded(self, query: Query) -> Query:
        return replace(query, seed=self.rng.randrange(1, 2**31))

    def short_query(self, max_tokens: int) -> Query:
        return self.query([ChatMessage("user", self.question())], max_tokens)

    def long_query(self, prompt_tokens: int, max_tokens: int) -> Query:
        return self.query(self.long_chat(prompt_tokens), max_tokens)

    def long_chat(self, tokens: int) -> list[ChatMessage]:
        """`tokens` includes the chat template's."""
        return [ChatMessage("user", self.question(tokens - self._scale.template_tokens))]

    def _characters(self, tokens: int) -> int:
        return round(tokens * self._scale.characters_per_token)

    def _passage(self, tokens: int, last_sentence: Callable[[Random], str]) -> str:
        room = self._characters(tokens)
        text = ""
        while room - len(text) >= _LAST_SENTENCE.stop:
            sentence = grammar.statement(self.rng)
            sentence += " " if self.rng.randrange(_PARAGRAPH_SENTENCES) else "\n\n"
            if room - len(text) - len(sentence) >= _LAST_SENTENCE.start:
                text += sentence
        endings = [last_sentence(self.rng) for _ in range(_DRAWS_TO_FIT)]
        return text + min(endings, key=lambda ending: abs(room - len(text) - len(ending)))


async def calibrate(client: Client, writer_type: type[Writer] = Writer) -> TokenScale:
    """From the usage that a server reports. The samples never change, so a seed keeps its prompts."""
    by_characters = writer_type("calibration", TokenScale(characters_per_token=1, template_tokens=0))
    one_token = Query([ChatMessage("user", "A")], max_tokens=1)
    template_tokens = await _prompt_tokens(client, one_token) - 1
    characters = tokens = 0
    for _ in range(_SAMPLES):
        sample = replace(one_token, prompt=[ChatMessage("user", by_characters.prose(_SAMPLE_CHARACTERS))])
        characters += sample.characters
        tokens += await _prompt_tokens(client, sample) - template_tokens
    if not characters / 20 < tokens < characters * 2:
        raise RequestFailed(f"usage.prompt_tokens is not credible: {tokens} for {characters} characters")
    return TokenScale(characters / tokens, template_tokens)


async def _prompt_tokens(client: Client, query: Query) -> int:
    return (await client.ask(query, streamed=False)).reported_usage().prompt_tokens
