"""What a workload is given and gives back, and the checks that every counted reply must pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Self

import trio

from killcord import KillcordError
from killcord_load.bench.quiet import QuietWatch
from killcord_load.client import server_info
from killcord_load.client.client import Client
from killcord_load.client.receiving import ReceivedReply
from killcord_load.client.values import ChatMessage, Query, ReportedUsage
from killcord_load.text.writer import TokenScale, Writer, calibrate

_TOLERANCE = 0.2  # of a prompt's length, for the scale's error and for openings that match by chance
_TOLERANCE_TOKENS = 16
_TOKENS_THAT_MUST_SHOW = 16  # fewer can all be markers, or parts of a character


class CheckFailed(KillcordError):
    """The server answered, but did not do the work that the figure would stand for."""


@dataclass(frozen=True, slots=True)
class TimedReply:
    text: str
    usage: ReportedUsage
    seconds: float


@dataclass(frozen=True, slots=True)
class BenchServer:
    client: Client
    scales: Mapping[type[Writer], TokenScale]
    quiet: QuietWatch
    streams_usage: bool

    @classmethod
    async def prepare(cls, client: Client, poll_seconds: float, writer_types: Iterable[type[Writer]]) -> Self:
        """Every server gets these same requests, which also warm it up."""
        await server_info.choose_model(client)
        scales = {writer_type: await calibrate(client, writer_type) for writer_type in writer_types}
        greeting = await client.ask(
            Query([ChatMessage("user", "Good morning.")], max_tokens=16), streamed=True
        )
        quiet = QuietWatch(client, poll_seconds)
        await quiet.learn_idle()
        return cls(client, scales, quiet, streams_usage=greeting.usage is not None)

    @property
    def scale(self) -> TokenScale:
        """For the checks: of the text with the fewest tokens, so that none is taken for cut."""
        return max(self.scales.values(), key=lambda scale: scale.characters_per_token)

    async def reply(self, query: Query) -> TimedReply:
        """Streamed, unless the server reports usage only for whole replies."""
        start = trio.current_time()
        heard = await self.client.ask(query, streamed=self.streams_usage)
        reply = TimedReply(heard.text, heard.reported_usage(), trio.current_time() - start)
        self._check(query, reply)
        return reply

    async def replies_at_once(self, queries: Sequence[Query]) -> tuple[list[TimedReply], float]:
        """The replies in the order asked, and the seconds for all."""
        replies: dict[int, TimedReply] = {}

        async def fetch(index: int) -> None:
            replies[index] = await self.reply(queries[index])

        start = trio.current_time()
        async with trio.open_nursery() as nursery:
            for index in range(len(queries)):
                nursery.start_soon(fetch, index)
        return [replies[index] for index in range(len(queries))], trio.current_time() - start

    async def hold(self, query: Query, streamed: bool, into: ReceivedReply) -> NoReturn:
        """A request that must still be open when it is cancelled."""
        await self.client.ask(query, streamed=streamed, into=into)
        raise CheckFailed(
            f"a reply of up to {query.max_tokens} tokens ended while it was still needed as load"
        )

    def is_cold(self, reply: TimedReply) -> bool:
        allowed = self.scale.template_tokens + _TOLERANCE * reply.usage.prompt_tokens
        return (reply.usage.cached_tokens or 0) <= allowed

    def check_cold(self, reply: TimedReply) -> None:
        if not self.is_cold(reply):
            cached, length = reply.usage.cached_tokens, reply.usage.prompt_tokens
            raise CheckFailed(f"{cached} of {length} prompt tokens were cached already; use another seed")

    def check_cached(self, reply: TimedReply, sent_before: int) -> None:
        cached = reply.usage.cached_tokens
        if cached is not None and cached < (1 - _TOLERANCE) * sent_before:
            raise CheckFailed(f"only {cached} of a conversation's {sent_before} tokens were still cached")

    def _check(self, query: Query, reply: TimedReply) -> None:
        produced, read = reply.usage.completion_tokens, reply.usage.prompt_tokens
        if query.has_fixed_length and produced != query.max_tokens:
            raise CheckFailed(f"usage counts {produced} tokens where {query.max_tokens} were asked for")
        if produced >= _TOKENS_THAT_MUST_SHOW and not reply.text:
            raise CheckFailed(f"usage counts {produced} tokens, but no text came")
        sent = round(query.characters / self.scale.characters_per_token)
        if read < sent * (1 - _TOLERANCE) - _TOLERANCE_TOKENS:
            raise CheckFailed(f"usage counts {read} prompt tokens where about {sent} were sent")


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """The spans of time in a run. A range is drawn from by seed, so as not to beat with a server's polls."""

    limit_seconds: float  # for one measurement, and for one wait for quiet
    poll_seconds: float = 0.25
    storm_seconds: float = 15.0
    decode_seconds: tuple[float, float] = (1.5, 2.5)  # from the first token to the hang-up
    prefill_seconds: tuple[float, float] = (0.3, 0.6)  # from the requests to the hang-up


@dataclass(frozen=True, slots=True)
class TrialSetup:
    server: BenchServer
    writer: Writer
    timing: Timing
    restart_command: str | None = None


@dataclass(frozen=True, slots=True)
class Measurement:
    figure: float
    details: Mapping[str, float] = field(default_factory=dict)
