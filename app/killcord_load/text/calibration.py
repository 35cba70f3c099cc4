"""Learns a server's ruler from the prompt tokens that it reports."""

from dataclasses import replace

from killcord_load.client.client import Client
from killcord_load.client.errors import RequestFailed
from killcord_load.client.values import Ask, Message
from killcord_load.text.writer import Ruler, Writer

# Several small samples, since one large one would not fit a small context.
_SAMPLES = 4
_SAMPLE_CHARACTERS = 1500


async def calibrate(client: Client) -> Ruler:
    """The samples never change, so that a seed gives the same prompts in every run on one model."""
    by_characters = Writer("calibration", Ruler(characters_per_token=1, template_tokens=0))
    one_token = Ask([Message("user", "A")], max_tokens=1)
    template_tokens = await _prompt_tokens(client, one_token) - 1
    characters = tokens = 0
    for _ in range(_SAMPLES):
        sample = replace(one_token, prompt=[Message("user", by_characters.prose(_SAMPLE_CHARACTERS))])
        characters += sample.characters
        tokens += await _prompt_tokens(client, sample) - template_tokens
    if not characters / 20 < tokens < characters * 2:
        raise RequestFailed(f"usage.prompt_tokens is not credible: {tokens} for {characters} characters")
    return Ruler(characters / tokens, template_tokens)


async def _prompt_tokens(client: Client, ask: Ask) -> int:
    return (await client.ask(ask, streamed=False)).reported_usage().prompt_tokens
