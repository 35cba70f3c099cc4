"""The prompts' text and its length."""

import re

import pytest

from killcord_load.client.client import Client
from killcord_load.client.errors import RequestFailed
from killcord_load.client.wire import Address
from killcord_load.text.writer import TokenScale, Writer, calibrate
from load.mocks import Peer

SCALE = TokenScale(characters_per_token=5, template_tokens=0)


def repeated_share(text, length):
    words = re.findall(r"\w+|\S", text)
    runs = [tuple(words[at : at + length]) for at in range(len(words) - length)]
    return 1 - len(set(runs)) / len(runs)


@pytest.mark.parametrize("seed", "abcde")
def test_prose_is_well_formed_and_leaves_little_to_copy(seed):
    text = Writer(seed, SCALE).prose(3000)
    assert not re.search(r"[<>|]|  |\ba [aeiou]|\. [a-z]", text)
    assert repeated_share(text, 3) < 0.05
    assert repeated_share(text, 5) < 0.003


@pytest.mark.parametrize("tokens", [10, 20, 50, 333, 3000])
def test_text_is_as_long_as_asked(tokens):
    writer = Writer("length", SCALE)
    for text in (writer.prose(tokens), writer.question(tokens)):
        assert len(text) == pytest.approx(5 * tokens, abs=30)


def test_a_fork_does_not_depend_on_what_was_drawn_before():
    used, fresh = Writer("seed", SCALE), Writer("seed", SCALE)
    used.prose(100)
    assert used.fork("a").prose(50) == fresh.fork("a").prose(50) != fresh.fork("b").prose(50)


@pytest.mark.parametrize("token", [r"(?s).", r"(?s).{1,3}", r"\w+|\S"])
async def test_calibration_hits_a_length_on_any_tokenizer(token):
    class Tokenizes(Peer):
        def _tokenize(self, text):
            return re.findall(token, "a long preamble from the template " * 5 + text)

    async with Tokenizes().serve() as url:
        client = Client(Address.parse(url))
        query = Writer("seed", await calibrate(client)).long_query(2000, max_tokens=1)
        usage = (await client.ask(query, streamed=False)).usage
    assert usage.prompt_tokens == pytest.approx(2000, rel=0.04)


async def test_a_server_that_counts_nothing_cannot_be_calibrated():
    async with Peer(longest_prompt=0).serve() as url:
        with pytest.raises(RequestFailed, match="not credible"):
            await calibrate(Client(Address.parse(url)))
