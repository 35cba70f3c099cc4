"""Work off trio's thread stops when it is left, and waits only for work of its own size."""

import random
import threading
import time
from contextlib import suppress

import pytest
import trio

import killcord
from killcord import Offloader, offloading
from killcord.testing import ScriptedBackend
from support.engines import HI, collect, until, user

SMALL, LARGE = 10**4, 10**7
ENDLESS = (
    "{{ messages[0].content }}{% if messages[0].content.startswith('loop') %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
)


class Spin:
    running = 0

    def __call__(self):
        self.running += 1
        try:
            while True:
                pass
        finally:
            self.running -= 1


async def test_work_without_a_check_has_ended_once_it_is_cancelled_and_small_work_passes_it():
    offloader, spin = Offloader(), Spin()
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(offloader.run, LARGE, spin)
        await until(lambda: spin.running)
        assert await offloader.run(SMALL, threading.get_ident) != threading.get_ident()
        nursery.cancel_scope.cancel()
    assert spin.running == 0


async def test_a_cancellation_never_lands_in_the_next_work():
    offloader, chance = Offloader(), random.Random(0)
    for _ in range(1000):
        with trio.move_on_after(chance.random() / 3000):
            await offloader.run(SMALL, lambda: sum(n for n in range(chance.randrange(5000))))
        assert await offloader.run(SMALL, lambda: sum(n for n in range(100))) == 4950


async def test_a_finalizer_is_left_to_finish_and_work_that_ignores_one_stop_gets_another():
    class Garbage:
        def __del__(self):
            steps.append("finalizing")
            for _ in range(200):
                time.sleep(0.001)
            steps.append("finalized")

    def work():
        with suppress(BaseException):
            Garbage()
            Spin()()
        Spin()()

    steps = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(Offloader().run, SMALL, work)
        await until(lambda: steps)
        nursery.cancel_scope.cancel()
    assert steps == ["finalizing", "finalized"]


async def test_a_template_that_never_ends_is_refused_after_its_time(monkeypatch):
    monkeypatch.setattr(offloading, "_BASE_SECONDS", 0.1)
    async with killcord.open_engine(ScriptedBackend(chat_template=ENDLESS)) as engine:
        with pytest.raises(killcord.InvalidRequest, match="takes over"):
            await collect(engine.chat(user("loop" * 1000)))
        assert (await collect(engine.chat(HI, max_tokens=1))).text


async def test_closing_the_engine_stops_a_prompt_that_is_being_made(nursery):
    async def ask():
        with pytest.raises(killcord.EngineUnavailable, match="closed"):
            await engine.count_tokens(killcord.ChatRequest(user("loop" * 10**6)))
        told.set()

    told = trio.Event()
    async with killcord.open_engine(ScriptedBackend(chat_template=ENDLESS)) as engine:
        nursery.start_soon(ask)
        await trio.sleep(0.05)
    await until(told.is_set)
