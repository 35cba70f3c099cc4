"""However a reply's block is left, its work stops."""

import contextlib
import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import pytest
import trio
import trio.testing

import killcord
from killcord.runtime import loading
from killcord.testing import ScriptedBackend
from support.engines import HI, Gate, assert_free, collect, load, until


@pytest.fixture(autouse=True)
def without_garbage_collection():
    gc.disable()
    yield
    gc.enable()


async def by_break(engine):
    async with engine.chat(HI) as reply:
        async for _ in reply:
            break
    return reply


async def by_raising(engine):
    with pytest.raises(ZeroDivisionError):
        async with engine.chat(HI) as reply:
            async for _ in reply:
                raise ZeroDivisionError
    return reply


async def by_cancelling(engine):
    with trio.CancelScope() as scope:
        async with engine.chat(HI) as reply:
            async for _ in reply:
                scope.cancel()
    assert scope.cancelled_caught
    return reply


async def by_timeout_while_collecting(engine):
    with trio.move_on_after(0.05):
        async with engine.chat(HI) as reply:
            await reply.collect()
    return reply


async def without_reading(engine):
    async with engine.chat(HI, n=20) as reply:
        pass
    return reply


@pytest.mark.parametrize(
    "leave", [by_break, by_raising, by_cancelling, by_timeout_while_collecting, without_reading]
)
async def test_the_slot_is_free_on_leaving_and_the_reply_is_dead(leave):
    backend = ScriptedBackend(step_seconds=0.005)
    async with killcord.open_engine(backend) as engine:
        reply = await leave(engine)
        assert load(engine) == (0, 0)
        assert engine.status().totals.cancelled == 1
        for later_use in (reply.collect, reply.receive, reply.__anext__):
            with pytest.raises(killcord.ReplyClosed, match="block has ended"):
                await later_use()
        await assert_free(engine, backend)


def test_ctrl_c_frees_the_slot_and_arrives_unwrapped():
    backend = ScriptedBackend(step_seconds=0.005)
    seen = []

    async def main():
        async with killcord.open_engine(backend) as engine:
            try:
                async with engine.chat(HI) as reply:
                    await anext(reply)
                    threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
                    await reply.collect()
            finally:
                seen.append(load(engine))

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert seen == [(0, 0)]
    assert backend.closed
    assert not any(thread.name == "killcord-worker" for thread in threading.enumerate())


async def test_a_reader_in_another_task_is_told_when_the_block_ends(nursery):
    async def read(reply, task_status):
        task_status.started()
        with pytest.raises(killcord.ReplyClosed):
            await reply.collect()
        told.set()

    told = trio.Event()
    async with killcord.open_engine(ScriptedBackend(step_seconds=0.005)) as engine:
        async with engine.chat(HI) as reply:
            await nursery.start(read, reply)
        await until(told.is_set)


async def test_a_stop_string_ends_the_work_though_nobody_reads():
    backend = ScriptedBackend("one two. " + "more " * 1000, step_seconds=0.002)
    async with killcord.open_engine(backend) as engine, engine.chat(HI, stop=".") as reply:
        await until(lambda: load(engine) == (0, 0))
        assert engine.status().totals.generated_tokens < 500
        assert (await reply.collect()).text == "one two"


@pytest.mark.parametrize(
    ("script", "options", "cause", "tokens"),
    [("ab.", {"stop": "."}, "stop_string", 3), ("a" * 2000, {}, "repetition", 1024)],
    ids=["stop string", "repetition"],
)
async def test_replies_end_in_their_own_step_and_a_group_goes_on_while_trio_is_blocked(
    script, options, cause, tokens
):
    backend = ScriptedBackend(script + "more " * 1000)
    async with killcord.open_engine(backend, slots=2) as engine:
        async with engine.group([killcord.CompletionRequest("x", **options)] * 5) as group:
            deadline = time.monotonic() + 30
            while load(engine) != (0, 0) and time.monotonic() < deadline:
                threading.Event().wait(0.01)
            totals = engine.status().totals
            assert (totals.generated_tokens, totals.abandoned_tokens) == (5 * tokens, 0)
            assert {result.choices[0].finished.cause for result in await group.collect()} == {cause}


async def test_a_step_is_interrupted_only_once_nobody_in_it_is_left():
    backend = ScriptedBackend(interruptible=True, step_seconds=0.001)
    async with killcord.open_engine(backend) as engine:
        async with engine.chat(HI, max_tokens=200) as stays:
            for _ in range(10):
                await by_break(engine)
            text = (await stays.collect()).text
        assert text == (await collect(engine.chat(HI, max_tokens=200))).text

        backend.step_seconds, steps = 60, len(backend.steps)
        async with engine.chat(HI):
            await until(lambda: len(backend.steps) > steps)
        assert load(engine) == (0, 0)


async def test_closing_the_engine_fails_its_open_replies_and_refuses_new_ones():
    backend = ScriptedBackend(step_seconds=0.005)
    async with killcord.open_engine(backend) as engine:
        async with engine.chat(HI) as reply:
            async with trio.open_nursery() as closers:
                closers.start_soon(engine.aclose)
                closers.start_soon(engine.aclose)
            with pytest.raises(killcord.EngineUnavailable, match="closed"):
                await reply.collect()
        assert backend.closed
        assert load(engine) == (0, 0)
        with pytest.raises(killcord.EngineUnavailable, match="closed"):
            await collect(engine.chat(HI))


async def test_nothing_of_a_closed_engine_waits_for_the_garbage_collector(tiny_model):
    def left():
        return [one for one in gc.get_objects() if type(one).__name__ in ("LlamaTokenizer", "Encoding")]

    gc.collect()
    before = left()
    async with killcord.open_engine(tiny_model("tiny-llama")) as engine:
        await collect(engine.chat(HI, max_tokens=3, output=killcord.Regex("a+")))
    del engine
    await until(lambda: left() == before)


@pytest.mark.parametrize("slots", [1, 2])
async def test_a_choice_that_cannot_begin_fails_only_its_group(slots):
    backend = ScriptedBackend()
    requests = [
        killcord.CompletionRequest("a", max_tokens=50),
        killcord.CompletionRequest("b", seed=10**5000),
    ]
    async with killcord.open_engine(backend, slots=slots) as engine:
        with pytest.raises(killcord.GenerationFailed):
            await collect(engine.group(requests))
        await assert_free(engine, backend)


async def test_a_cancelled_reply_is_freed_without_the_garbage_collector():
    async with killcord.open_engine(ScriptedBackend(step_seconds=0.001)) as engine:
        async with engine.chat(HI) as reply:
            scope = weakref.ref(reply._scope)
            reply.cancel()
            with contextlib.suppress(killcord.ReplyCancelled):
                await reply.collect()
        del reply
        await collect(engine.chat(HI, max_tokens=1))
        assert scope() is None


async def test_a_request_that_leaves_in_its_first_step_logs_what_the_cache_had(caplog):
    caplog.set_level("INFO", "killcord.request")
    backend, gate = ScriptedBackend(), Gate()
    async with killcord.open_engine(backend, delivery_seconds=1) as engine:
        await collect(engine.complete("a" * 50, max_tokens=1))
        backend.before_step = gate
        async with engine.complete("a" * 50 + "bb") as reply:
            await gate.reached()
            await trio.testing.wait_all_tasks_blocked()
            reply.cancel()
            gate.open()
    assert "cached_tokens=50 " in caplog.messages[-1]


async def test_a_waiting_request_leaves_at_once_even_during_a_long_step():
    gate = Gate()
    async with killcord.open_engine(ScriptedBackend(before_step=gate), slots=1) as engine, engine.chat(HI):
        await gate.reached()
        async with engine.chat(HI):
            assert load(engine) == (1, 1)
        assert load(engine) == (1, 0)
        gate.open()


async def test_cancelling_a_load_stops_it():
    class Slow:
        stopped = False

        def load(self, settings, report):
            try:
                while True:
                    report(killcord.Progress("Loading", 0, None))
                    threading.Event().wait(0.001)
            finally:
                self.stopped = True

    loader, reports = Slow(), []
    with trio.move_on_after(0.1):
        async with killcord.open_engine(loader, on_progress=reports.append):
            pytest.fail("the load cannot finish")
    assert loader.stopped
    assert reports[0].activity == "Loading"


async def test_entering_an_engine_already_cancelled_loads_nothing_and_waits_for_nothing(monkeypatch):
    monkeypatch.setattr(loading, "_TIDY_SECONDS", 3600)
    backend = ScriptedBackend()
    with trio.CancelScope() as scope:
        scope.cancel()
        async with killcord.open_engine(backend):
            pytest.fail("it is cancelled")
    assert not hasattr(backend, "info")


def test_ctrl_c_at_any_line_of_opening_or_closing_leaves_no_thread():
    owners = {"opening.py", "loading.py", "engine.py", "runtime.py", "worker.py", "offloading.py"}

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)  # trio's handler
            return trace if Path(frame.f_code.co_filename).name in owners else None

        async def main():
            sys.settrace(trace)
            try:
                async with killcord.open_engine(backend):
                    pass
            finally:
                sys.settrace(None)

        backend = ScriptedBackend(chat_template=None)
        try:
            trio.run(main)
        except KeyboardInterrupt:
            assert backend.closed or not hasattr(backend, "info"), line
            assert not any(thread.name == "killcord-worker" for thread in threading.enumerate()), line
            return True
        return False

    assert sum(itertools.takewhile(bool, map(interrupt_at, itertools.count()))) > 100


@pytest.mark.parametrize("method", ["first_token", "gap", "freed", "ended"])
async def test_an_observer_that_raises_harms_nothing(method, caplog):
    observer = killcord.Observer()
    setattr(observer, method, lambda *_: 1 / 0)
    backend = ScriptedBackend(step_seconds=0.001)
    async with killcord.open_engine(backend, observer=observer) as engine:
        for _ in range(2):
            await by_break(engine)
            assert load(engine) == (0, 0)
            assert len((await collect(engine.chat(HI, max_tokens=5))).text) == 5
    assert caplog.text.count(f"{method} raised") == 1


async def test_iterating_over_waiting_events_handles_each_once():
    backend = ScriptedBackend("a")
    async with killcord.open_engine(backend) as engine:
        async with engine.group([killcord.CompletionRequest("x")] * 500) as group:
            await group.wait()
            with mock.patch.object(group, "receive", wraps=group.receive) as receive:
                assert len([event async for event in group]) == 1000
    assert receive.call_count == 2


@pytest.mark.parametrize("memory", ["attention", "recurrent"])
@pytest.mark.parametrize("finishes", [True, False])
async def test_pauses_give_no_slot_twice_and_leave_nothing_of_a_private_request(memory, finishes):
    requests = [
        killcord.CompletionRequest(letter * 40, max_tokens=400, namespace=None) for letter in "abcdef"
    ]
    backend = ScriptedBackend(memory=memory, step_seconds=0.0002)
    async with killcord.open_engine(backend, kv_tokens=1000, slots=4) as engine:
        async with engine.group(requests) as group:
            await until(lambda: any(live.phase == "paused" for live in engine.status().requests))
            if finishes:
                await group.collect()
        cache, spans = engine.status().cache, engine.timeline()
    assert (cache.entries, cache.cached_tokens, cache.checkpoints) == (0, 0, 0)
    assert {span.slot for span in spans} == {0, 1, 2, 3}
    for one, other in itertools.combinations(spans, 2):
        assert one.slot != other.slot or one.ended_at <= other.started_at or other.ended_at <= one.started_at


def test_the_library_imports_nothing_of_the_web_stack():
    code = "import sys, killcord, killcord.testing; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "killcord" in loaded
    assert not loaded & {
        "quart",
        "quart_trio",
        "hypercorn",
        "werkzeug",
        "flask",
        "killcord_server",
        "llama_cpp",
    }
