"""Patient clients among others that keep giving up."""

from collections import Counter
from http import HTTPStatus

import trio

from killcord_load.bench.measuring import BenchServer, Measurement, TrialSetup
from killcord_load.client.errors import HttpError
from killcord_load.leaving import Leaver, arrival_seconds, come_and_go
from killcord_load.text.writer import Writer

_PATIENTS = 2
_PATIENT_TOKENS = 64
_MOST_PATIENT_REQUESTS = 2000  # each
_LEAVERS_A_SECOND = 4
_LEAVER_PROMPT_TOKENS = (50, 1400)
_LEAVER_REPLY_TOKENS = 128
_PATIENCE_SECONDS = (0.05, 0.5)
_CALM_SHARE = 0.2  # of the storm's length, spent first on the undisturbed rate
# Only whole replies have usage, so the last ones run past the storm's end. It goes on meanwhile, to at most
# this multiple of its length, or a starved client would make up its figure in the calm.
_LONGEST_STORM = 4
_SHEDDING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


async def storm(setup: TrialSetup) -> Measurement:
    server, writer, seconds = setup.server, setup.writer, setup.timing.storm_seconds
    count = round(seconds * _LONGEST_STORM * _LEAVERS_A_SECOND)
    leavers = [_draw_leaver(writer, index) for index in range(count)]
    undisturbed = await _patient_rate(server, writer.fork("calm"), seconds * _CALM_SHARE)
    tally = Counter(leavers_sent=0, leavers_refused=0)

    async def visit(arrival: float, leaver: Leaver) -> None:
        await trio.sleep(arrival)
        tally["leavers_sent"] += 1
        try:
            await come_and_go(server.client, leaver)
        except HttpError as refusal:
            if refusal.status not in _SHEDDING:
                raise
            tally["leavers_refused"] += 1

    async with trio.open_nursery() as nursery:
        for arrival, leaver in leavers:
            nursery.start_soon(visit, arrival, leaver)
        rate = await _patient_rate(server, writer.fork("storm"), seconds)
        nursery.cancel_scope.cancel()
    calm = {"undisturbed_tokens_per_second": undisturbed, "share_of_undisturbed": rate / undisturbed}
    return Measurement(rate, {**calm, **tally})


def _draw_leaver(writer: Writer, index: int) -> tuple[float, Leaver]:
    rng = writer.rng
    return arrival_seconds(index, _LEAVERS_A_SECOND, rng), Leaver(
        patience_seconds=rng.uniform(*_PATIENCE_SECONDS),
        streamed=index % 2 == 0,
        query=writer.long_query(rng.randint(*_LEAVER_PROMPT_TOKENS), _LEAVER_REPLY_TOKENS),
    )


async def _patient_rate(server: BenchServer, writer: Writer, seconds: float) -> float:
    start = trio.current_time()
    rates = []

    async def ask_in_a_loop(own: Writer) -> None:
        tokens = 0
        for _ in range(_MOST_PATIENT_REQUESTS):
            tokens += (await server.reply(own.short_query(_PATIENT_TOKENS))).usage.completion_tokens
            if trio.current_time() - start >= seconds:
                break
        rates.append(tokens / (trio.current_time() - start))

    async with trio.open_nursery() as nursery:
        for index in range(_PATIENTS):
            nursery.start_soon(ask_in_a_loop, writer.fork(str(index)))
    return sum(rates)
