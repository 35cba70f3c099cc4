"""Hang-ups and affinity through the HAProxy configuration that we ship, with two replicas."""

import random
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from killcord.testing import ScriptedBackend
from killcord_server.server import drain
from support.clients import WAYS_TO_LEAVE, Leaver
from support.engines import HI, Gate, collect, load, until, user
from support.processes import haproxy, needs_haproxy
from support.serving import CHAT, ENDPOINTS, serving, streamed_text

pytestmark = needs_haproxy


class Pair:
    def __init__(self, servers, backends, port, http):
        self.servers, self.backends, self.port, self.http = servers, backends, port, http

    def load(self):
        return tuple(map(sum, zip(*(load(server.engine) for server in self.servers), strict=True)))

    def total(self, name):
        return sum(getattr(server.engine.status().totals, name) for server in self.servers)


@asynccontextmanager
async def replicas(slots=16, **script):
    backends = [ScriptedBackend(**script) for _ in range(2)]
    async with serving(backends[0], slots=slots) as one, serving(backends[1], slots=slots) as two:
        with haproxy(one.url, two.url) as port:
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", verify=False, timeout=30
            ) as http:
                yield Pair([one, two], backends, port, http)


async def test_hang_ups_at_random_moments_leave_a_neighbour_unharmed():
    chance = random.Random(1)
    long_stream = {"stream": True, "max_tokens": 30_000}
    async with replicas(step_seconds=0.001) as pair:
        async with pair.http.stream("POST", CHAT, json=long_stream | {"messages": HI}) as neighbour:
            parts = neighbour.aiter_text()
            heard = await anext(parts)
            for round_ in range(200):
                body = long_stream | {"messages": user(f"Number {round_}")}
                client = await Leaver.send(pair.port, WAYS_TO_LEAVE[round_ % 4], CHAT, body)
                await until(lambda: sum(pair.load()) == 2)
                await trio.sleep(chance.uniform(0, 0.01))
                await client.leave()
                await until(lambda: pair.load() == (1, 0))
                await client.close()
                heard += await anext(parts) if round_ % 10 == 0 else ""
            await parts.aclose()
        await until(lambda: pair.load() == (0, 0))
        assert min(server.engine.status().totals.cancelled for server in pair.servers) > 50
        text = streamed_text(heard.rpartition("\n\n")[0])
        assert text == (await collect(pair.servers[0].engine.chat(HI, max_tokens=len(text)))).text


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
@pytest.mark.parametrize(
    ("path", "prompt", "stream"),
    [*((path, "Hi", False) for path in ENDPOINTS), (CHAT, "word " * 4000, True)],
    ids=[*ENDPOINTS, "h3"],
)
async def test_no_step_follows_the_one_that_was_running(way, path, prompt, stream):
    gate = Gate(after=3)
    async with replicas(before_step=gate) as pair:
        client = await Leaver.send(pair.port, way, path, ENDPOINTS[path](prompt) | {"stream": stream})
        await gate.reached()
        await client.leave()
        await until(lambda: pair.total("cancelled") == 1)
        gate.open()
        await until(lambda: pair.load() == (0, 0))
        assert sum(len(backend.steps) for backend in pair.backends) == 4
        await client.close()


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
async def test_queued_requests_leave_with_nothing_computed(way):
    async with replicas(slots=1, step_seconds=0.005) as pair:
        async with pair.servers[0].engine.complete("busy"), pair.servers[1].engine.complete("busy"):
            await until(lambda: pair.total("generated_tokens") and pair.load() == (2, 0))
            bodies = [{"messages": user(str(index)), "stream": index % 2 == 0} for index in range(5)]
            clients = [await Leaver.send(pair.port, way, CHAT, body) for body in bodies]
            await until(lambda: pair.load() == (2, 5))
            for client in clients:
                await client.leave()
            await until(lambda: pair.load() == (2, 0))
            assert pair.total("prompt_tokens") == 2 * len("busy")
            for client in clients:
                await client.close()


@pytest.mark.parametrize("systems", [0, 1, 2])
async def test_a_conversation_stays_on_one_replica_and_conversations_spread(systems):
    system = [{"role": "system", "content": "Be brief. " * 2000}] * systems
    async with replicas(reply="Yes.") as pair:
        homes = []
        for chat in range(12):
            messages, seen = list(system), set()
            for turn in range(3):
                messages += user(f"Chat {chat}, turn {turn}")
                seen.add((await pair.http.post(CHAT, json={"messages": messages})).headers["x-replica"])
                messages.append({"role": "assistant", "content": "Yes."})
            homes += seen
        assert (len(homes), set(homes)) == (12, {"one", "two"})


async def test_a_draining_replica_is_passed_over():
    async def answers():
        responses = [await pair.http.post(CHAT, json={"messages": user(str(index))}) for index in range(10)]
        return {(response.status_code, response.headers["x-replica"]) for response in responses}

    async with replicas(reply="Yes.") as pair:
        await drain(pair.servers[0].service)
        assert await answers() == {(200, "two")}
