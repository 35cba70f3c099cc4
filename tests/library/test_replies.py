"""Reading replies and groups, and what a failure does to them."""

import pytest
import trio

import killcord
from killcord import ChatRequest, CompletionRequest, Finished, Text
from killcord.testing import ScriptedBackend
from support.engines import HI, Gate, assert_free, collect, load, until


async def test_events_end_with_finished_and_collect_still_gives_the_whole():
    async with killcord.open_engine(ScriptedBackend("Hello", step_seconds=0.005)) as engine:
        async with engine.complete("abc") as reply:
            *texts, finished = [event async for event in reply]
            result = await reply.collect()
        assert "".join(event.text for event in texts) == result.text == "Hello"
        assert finished == result.choices[0].finished
        assert (finished.reason, finished.cause, result.usage) == (
            "stop",
            "end_of_turn",
            killcord.Usage(3, 6),
        )
        assert result.id == reply.id


async def test_deltas_merge_for_a_reader_who_lags():
    async with killcord.open_engine(ScriptedBackend("x" * 500)) as engine, engine.chat(HI) as reply:
        await until(lambda: engine.status().totals.finished)
        text, finished = await reply.receive()
        assert (text, type(finished)) == (Text(0, "x" * 500), Finished)
        assert await reply.receive() == []


async def test_a_receive_that_times_out_loses_nothing():
    backend = ScriptedBackend(step_seconds=0.001)
    async with killcord.open_engine(backend) as engine:
        events = []
        async with engine.chat(HI, max_tokens=200) as reply:
            while not events or isinstance(events[-1], Text):
                with trio.move_on_after(0.0007):
                    events += await reply.receive()
        assert "".join(e.text for e in events[:-1]) == (await collect(engine.chat(HI, max_tokens=200))).text


async def test_a_group_larger_than_the_queue_runs_in_order_and_leaves_room_for_others():
    backend = ScriptedBackend(lambda prompt: prompt.upper() if len(prompt) < 20 else "ok")
    requests = [CompletionRequest(f"item {index}") for index in range(200)]
    async with killcord.open_engine(backend, slots=4, queue=2) as engine, engine.group(requests) as group:
        assert sum(load(engine)) > 100
        assert (await collect(engine.chat(HI))).text == "ok"
        finishes = [index async for index, event in group if isinstance(event, Finished)]
        assert sorted(finishes) == list(range(200))
        assert [result.text for result in await group.collect()] == [f"ITEM {i}" for i in range(200)]


async def test_one_refusal_keeps_a_whole_group_from_starting():
    backend = ScriptedBackend()
    async with killcord.open_engine(backend, ctx=100) as engine:
        with pytest.raises(killcord.PromptTooLong):
            await collect(engine.group([ChatRequest(HI), CompletionRequest("x" * 5000)]))
        assert load(engine) == (0, 0)
        assert await collect(engine.group([])) == []
    assert not backend.steps


async def test_the_first_error_cancels_the_rest_of_a_group_before_its_block_is_left():
    def fail_once(step):
        backend.before_step = None
        raise OSError("device lost")

    backend = ScriptedBackend(before_step=fail_once, step_seconds=0.005)
    async with killcord.open_engine(backend, slots=1) as engine, engine.group([ChatRequest(HI)] * 5) as group:
        with pytest.raises(killcord.GenerationFailed, match="device lost"):
            await group.collect()
        totals = engine.status().totals
        assert (totals.failed, totals.cancelled) == (1, 4)
        await assert_free(engine, backend)


async def test_a_failed_step_fails_its_own_requests_and_no_others():
    def fail_third(step):
        gate(step)
        if len(backend.steps) == 3:
            raise RuntimeError("kernel fault")

    gate = Gate(after=1)
    backend = ScriptedBackend("abcdef", before_step=fail_third)
    async with killcord.open_engine(backend, slots=1) as engine, engine.chat(HI) as doomed:
        await gate.reached()
        async with engine.chat(HI) as waiting:
            gate.open()
            assert (await waiting.collect()).text == "abcdef"
        assert await doomed.receive() == [Text(0, "a"), Text(0, "b")]
        with pytest.raises(killcord.GenerationFailed, match="kernel fault"):
            await doomed.receive()
        await assert_free(engine, backend)


async def test_a_failed_step_on_a_recurrent_model_empties_the_cache():
    def fail_once(step):
        backend.before_step = None
        raise RuntimeError("kernel fault")

    async with killcord.open_engine(backend := ScriptedBackend(memory="recurrent")) as engine:
        first = await collect(engine.chat(HI, max_tokens=2))
        backend.before_step = fail_once
        with pytest.raises(killcord.GenerationFailed):
            await collect(engine.complete("unrelated"))
        again = await collect(engine.chat(HI, max_tokens=2))
        assert (again.text, again.usage.cached_tokens) == (first.text, 0)


async def test_logits_that_are_not_numbers_fail_only_their_request():
    class Broken(ScriptedBackend):
        def step(self, chunks):
            logits = super().step(chunks)
            logits[[chunk.prompt_length == 3 for chunk in chunks if chunk.outputs]] = float("nan")
            return logits

    async with killcord.open_engine(Broken(step_seconds=0.001)) as engine:
        async with engine.complete("fine", max_tokens=100) as neighbour:
            with pytest.raises(killcord.GenerationFailed, match="nan"):
                await collect(engine.complete("bad"))
            assert len((await neighbour.collect()).text) == 100


async def test_a_failed_fork_fails_its_request_and_the_next_is_served_from_an_empty_cache():
    class Broken(ScriptedBackend):
        def fork(self, *arguments):
            raise OSError("copy failed")

    async with killcord.open_engine(Broken()) as engine:
        first = await collect(engine.chat(HI, max_tokens=5))
        with pytest.raises(killcord.GenerationFailed, match="copy failed"):
            await collect(engine.chat(HI, max_tokens=5))
        assert (await collect(engine.chat(HI, max_tokens=5))).text == first.text


async def test_a_backend_that_cannot_free_memory_ends_the_engine_loudly():
    class Broken(ScriptedBackend):
        def forget(self, sequence_id):
            raise OSError("device lost")

    async with killcord.open_engine(Broken()) as engine:
        for _ in range(2):
            await collect(engine.chat(HI, max_tokens=1))  # the second makes the first redundant
        await until(lambda: not engine.status().healthy)
        with pytest.raises(killcord.EngineUnavailable, match="device lost"):
            await collect(engine.chat(HI))


async def test_status_shows_each_live_request():
    gate = Gate(after=3)
    async with killcord.open_engine(ScriptedBackend(before_step=gate), slots=1) as engine:
        async with engine.complete("abcd", n=2) as reply:
            await gate.reached()
            status = engine.status()
            gate.open()
        assert [(r.id, r.choice, r.phase, r.prompt_tokens, r.generated_tokens) for r in status.requests] == [
            (reply.id, 0, "decode", 4, 3),
            (reply.id, 1, "waiting", 4, 0),
        ]
        assert (status.running, status.waiting, status.cache.running_tokens) == (1, 1, 6)
