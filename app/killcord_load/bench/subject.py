"""A server under test, and the checks that every counted reply must pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

import trio

from killcord import KillcordError
from killcord_load.bench.quiet import QuietWatch
from killcord_load.client import insight
from killcord_load.client.client import Client
from killcord_load.client.transcript import Transcript
from killcord_load.client.values import Ask, Message, Usage
from killcord_load.text.calibration import calibrate
from killcord_load.text.writer import Ruler

_TOLERANCE = 0.2  # of a prompt's length, for the ruler's error and for openings that match by chance
_TOLERANCE_TOKENS = 16
_TOKENS_THAT_MUST_SHOW = 16  # fewer can all be markers, or parts of a character


class CheckFailed(KillcordError):
    """The server answered, but did not do the work that the figure would stand for."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    usage: Usage
    seconds: float


@dataclass(frozen=True, slots=True)
class Subject:
    client: Client
    ruler: Ruler
    quiet: QuietWatch
    streams_usage: bool

    @classmethod
    async def prepare(cls, client: Client, poll_seconds: float) -> Self:
        """Every server gets these same requests, which also warm it up."""
        await insight.choose_model(client)
        ruler = await calibrate(client)
        greeting = await client.ask(Ask([Message("user", "Good morning.")], max_tokens=16), streamed=True)
        quiet = QuietWatch(client, poll_seconds)
        await quiet.learn_idle()
        return cls(client, ruler, quiet, streams_usage=greeting.usage is not None)

    async def reply(self, ask: Ask) -> Reply:
        """Streamed, unless the server reports usage only for whole replies."""
        start = trio.current_time()
        heard = await self.client.ask(ask, streamed=self.streams_usage)
        reply = Reply(heard.text, heard.reported_usage(), trio.current_time() - start)
        self._check(ask, reply)
        return reply

    async def replies_at_once(self, asks: Sequence[Ask]) -> tuple[list[Reply], float]:
        """The replies in the order asked, and the seconds for all."""
        replies: dict[int, Reply] = {}

        async def fetch(index: int) -> None:
            replies[index] = await self.reply(asks[index])

        start = trio.current_time()
        async with trio.open_nursery() as nursery:
            for index in range(len(asks)):
                nursery.start_soon(fetch, index)
        return [replies[index] for index in range(len(asks))], trio.current_time() - start

    async def hold(self, ask: Ask, streamed: bool, into: Transcript) -> NoReturn:
        """A request that must still be open when it is cancelled."""
        await self.client.ask(ask, streamed=streamed, into=into)
        raise CheckFailed(f"a reply of up to {ask.max_tokens} tokens ended while it was still needed as load")

    def check_cold(self, reply: Reply) -> None:
        cached, length = reply.usage.cached_tokens or 0, reply.usage.prompt_tokens
        if cached > self.ruler.template_tokens + _TOLERANCE * length:
            raise CheckFailed(f"{cached} of {length} prompt tokens were cached already; use another seed")

    def _check(self, ask: Ask, reply: Reply) -> None:
        produced, read = reply.usage.completion_tokens, reply.usage.prompt_tokens
        if ask.schema is None and produced != ask.max_tokens:
            raise CheckFailed(f"usage counts {produced} tokens where {ask.max_tokens} were asked for")
        if produced >= _TOKENS_THAT_MUST_SHOW and not reply.text:
            raise CheckFailed(f"usage counts {produced} tokens, but no text came")
        sent = round(ask.characters / self.ruler.characters_per_token)
        if read < sent * (1 - _TOLERANCE) - _TOLERANCE_TOKENS:
            raise CheckFailed(f"usage counts {read} prompt tokens where about {sent} were sent")
