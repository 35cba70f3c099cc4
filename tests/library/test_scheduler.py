"""The scheduler on a simulated clock."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import killcord
from killcord.backend.llama.context import LlamaBackend
from killcord.cache.prefixes import Memory, PrefixCache
from killcord.scheduling.cost import TILE, Load, StepCost
from killcord.scheduling.pacing import SLOW_CHUNK, Limits
from killcord.scheduling.scheduler import MOST_FOREIGN_CELLS, MOST_PASSES, Scheduler
from killcord.values.sequence import Prompt, Sequence
from support.engines import collect


class Simulation:
    def __init__(self, slots=16, cells=100_000, token_seconds=0.0002, guess=None, **limits):
        self.limits = Limits(slots, max_batch=512, step_seconds=0.1, **limits)
        cache = PrefixCache(Memory(cells, 256, False, window=0, checkpoint_step=1, checkpoint_bytes=0))
        self.scheduler = Scheduler(self.limits, cache, StepCost(guess or token_seconds))
        self.token_seconds = token_seconds
        self.now = 0.0
        self.durations = []
        self.submitted = 0
        self.set_aside = False

    def submit(self, prompt, new=1):
        self.submitted += 1
        sequence = Sequence(Prompt.raw(np.full(prompt, self.submitted, np.int32)), new)
        self.scheduler.submit(sequence)
        return sequence

    def step(self):
        scheduler = self.scheduler
        streams = {sequence for sequence in scheduler.running if sequence.streaming and sequence.pending}
        plan = scheduler.plan()
        chunks = [chunk for _, chunk in plan.work]
        assert chunks or not (scheduler.running or scheduler.waiting)
        left_out = streams & set(scheduler.running) - {sequence for sequence, _ in plan.work}
        assert not left_out or (self.limits.takes_turns and not self.set_aside and not plan.load.streams)
        self.set_aside = bool(left_out)
        assert len({chunk.sequence_id for chunk in chunks}) == len(chunks) <= self.limits.slots
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.limits.max_batch

        depths = [chunk.start + offset for chunk in chunks for offset in range(len(chunk.tokens))]
        self.durations.append(self.token_seconds * (20 + len(depths) + sum(depths) / 2000))
        self.now += self.durations[-1]
        sampled = {sequence: [0] for sequence, chunk in plan.work if chunk.outputs}
        scheduler.commit(plan, self.durations[-1], sampled)
        assert scheduler.cache.ledger.used <= scheduler.cache.ledger.cells
        for sequence in sampled:
            if not sequence.room:
                scheduler.remove(sequence)
        return plan

    def finish(self, sequence, each_step=lambda: None):
        for steps in range(20_000):
            if not sequence.room:
                return steps
            each_step()
            self.step()
        pytest.fail("the sequence starved")


@pytest.mark.parametrize("guess", [1e-5, 2e-4, 1e-2])
def test_steps_come_to_last_the_target_whatever_the_first_guess(guess):
    simulation = Simulation(token_seconds=0.0002, guess=guess)
    simulation.finish(simulation.submit(12_000))
    settled = simulation.durations[8:-1]
    assert max(settled) < 0.12
    assert sum(settled) / len(settled) > 0.07  # Batches come in whole tiles, so most fall somewhat short.


@pytest.mark.parametrize("token_seconds", [0.002, 0.05])
def test_a_slow_model_keeps_the_smallest_chunk(token_seconds):
    simulation = Simulation(token_seconds=token_seconds)
    simulation.submit(1000)
    assert [simulation.step().load.prompt_tokens for _ in range(5)] == [TILE] * 5


def test_a_prompt_beside_a_stream_keeps_to_the_target_where_its_tokens_are_dear():
    simulation = Simulation(token_seconds=0.0015)
    simulation.submit(10, 10_000)
    for _ in range(20):
        simulation.step()
    simulation.finish(simulation.submit(7000))
    assert max(simulation.durations[40:]) < 0.11


def test_a_long_prompts_share_of_the_time_grows_with_its_age():
    def streams_share(seconds):
        began, generated = simulation.now, stream.generated
        while simulation.now < began + seconds:
            simulation.step()
        return (stream.generated - generated) * alone / (simulation.now - began)

    simulation = Simulation()
    stream = simulation.submit(10, 10_000)
    for _ in range(10):
        simulation.step()
    alone = simulation.durations[-1]
    simulation.submit(30_000)
    assert [streams_share(seconds) for seconds in (1, 2, 5)] == pytest.approx([3 / 4, 1 / 2, 1 / 4], abs=0.1)


@pytest.mark.parametrize("head_start", [0, 20])
def test_only_a_stream_that_is_under_way_holds_prompts_to_short_steps(head_start):
    simulation = Simulation(token_seconds=0.002)
    simulation.submit(TILE, 1000)
    for _ in range(head_start):
        simulation.step()
    for _ in range(10):
        simulation.submit(30, 1000)
    batches = {simulation.step().load.tokens for _ in range(5)}
    assert max(batches) < TILE if head_start else batches == {TILE}


def test_questions_on_one_long_prefix_start_together():
    simulation, shared = Simulation(token_seconds=0.002), np.full(2000, 7, np.int32)
    questions = [Sequence(Prompt.raw(np.append(shared, [end] * 30)), 100) for end in range(10, 20)]
    for question in questions:
        simulation.scheduler.submit(question)
    while not questions[-1].generated:
        simulation.step()
    assert questions[0].generated <= 7


def test_a_long_prompt_that_came_with_a_stream_takes_small_chunks():
    simulation = Simulation(token_seconds=0.05)
    simulation.submit(10, 1000)
    simulation.submit(5000)
    loads = [simulation.step().load for _ in range(30)]
    assert max(load.prompt_tokens for load in loads[1:]) == SLOW_CHUNK


@pytest.mark.parametrize(("depth", "apart"), [(100, False), (MOST_FOREIGN_CELLS, True)])
def test_a_prompt_takes_turns_with_streams_that_hold_many_cells(depth, apart):
    simulation = Simulation(takes_turns=True)
    streams = [simulation.submit(depth, 5000) for _ in range(2)]
    while streams[-1].generated < 20:
        simulation.step()
    prompt, began, token_times, mixed = simulation.submit(3000), simulation.now, [], set()
    while prompt.room:
        load = simulation.step().load
        mixed |= {bool(load.streams)} if load.prompt_tokens else set()
        token_times += [simulation.now] if load.streams else []
    assert mixed == {not apart}
    assert max(np.diff([began, *token_times])) < 0.12


async def test_a_real_engine_on_the_cpu_takes_turns(tiny_model, monkeypatch):
    def step(backend, chunks, step=LlamaBackend.step):
        batches.append([len(chunk.tokens) for chunk in chunks])
        return step(backend, chunks)

    batches = []
    monkeypatch.setattr(LlamaBackend, "step", step)
    async with (
        killcord.open_engine(tiny_model("tiny-llama"), drafts=False) as engine,
        engine.complete("a" * (MOST_FOREIGN_CELLS + 1), ignore_eos=True, max_tokens=7000) as stream,
    ):
        await stream.receive()
        batches.clear()
        await collect(engine.complete("b" * 300, max_tokens=1))
        assert engine.status().running == 1
    assert {len(batch) for batch in batches} == {1}
    assert max(batches) > [1]


def test_a_prompt_joins_streams_whose_cells_it_shares():
    simulation = Simulation(takes_turns=True)
    shared = np.full(3 * MOST_FOREIGN_CELLS, 7, np.int32)
    first, second = (Sequence(Prompt.raw(np.append(shared, [end] * 20)), 100) for end in (1, 2))
    simulation.scheduler.submit(first)
    while first.generated < 20:
        simulation.step()
    simulation.scheduler.submit(second)
    assert [sequence for sequence, _ in simulation.step().work] == [first, second]


def test_a_short_prompt_passes_more_long_ones_than_there_are_slots():
    simulation = Simulation(slots=4)
    for _ in range(20):
        simulation.submit(5000)
    for _ in range(5):
        simulation.step()
    assert simulation.finish(simulation.submit(30)) <= 2


@pytest.mark.parametrize(("slots", "cells"), [(16, 100_000), (1, 100_000), (16, 3100)])
@pytest.mark.parametrize("short", [100, 600])
def test_a_long_prompt_is_not_starved_by_a_flood_of_short_ones(slots, cells, short):
    def flood():
        while len(simulation.scheduler.waiting) < 20:
            simulation.submit(short, 3)

    simulation = Simulation(slots, cells)
    flood()
    simulation.step()
    steps = simulation.finish(simulation.submit(3000), flood)
    assert steps < 20 * 3 + 3 * (MOST_PASSES + 1) * 3000 / TILE


def test_a_long_prompt_gets_its_turn_though_short_ones_use_up_the_prompts_share():
    def flood():
        while len(simulation.scheduler.waiting) < 20:
            simulation.submit(100)

    simulation = Simulation()
    simulation.submit(10, 50_000)
    for _ in range(30):
        flood()
        simulation.step()
    assert simulation.finish(simulation.submit(3000), flood) < 2000


@pytest.mark.parametrize("stream_is_older", [True, False])
def test_a_request_that_waits_for_cells_does_not_hold_up_small_ones(stream_is_older):
    simulation = Simulation(cells=4000)
    order = [(2000, 1900), (3000, 1)]
    for request in order if stream_is_older else reversed(order):
        simulation.submit(*request)
    simulation.step()
    assert max(simulation.finish(simulation.submit(20)) for _ in range(20)) < 30


@given(
    st.integers(1, 6),
    st.lists(
        st.tuples(st.integers(1, 450), st.integers(1, 150), st.integers(0, 10), st.booleans()), max_size=12
    ),
)
def test_whatever_arrives_and_leaves_all_the_rest_finishes(slots, arrivals):
    simulation = Simulation(slots, cells=600)
    staying = []
    for prompt, new, steps, leaves in arrivals:
        sequence = simulation.submit(prompt, new)
        for _ in range(steps):
            simulation.step()
        if leaves and sequence.room:
            simulation.scheduler.remove(sequence)
        else:
            staying.append(sequence)
    for sequence in staying:
        simulation.finish(sequence)
    assert simulation.scheduler.running == simulation.scheduler.waiting == []
    assert simulation.scheduler.cache.status().running_tokens == 0


def test_noisy_small_steps_leave_the_forecast_for_a_large_one_near_the_truth():
    chance, cost = random.Random(0), StepCost(0.001)
    small, large = Load(2, 500), Load(2, 500).with_prompt(0, 500)
    for step in range(3000):
        load = large if step < 20 and step % 2 else small
        cost.learn(load, (0.005 + 0.001 * load.tokens) * (1 if step < 20 else chance.choice([1, 1, 3, 10])))
    assert 0.25 < cost.seconds(large) < 5  # It takes 0.5 s, or ten times that.


def test_a_stream_that_waits_for_its_grammar_keeps_the_steps_short():
    simulation = Simulation(token_seconds=0.001, interruptible=True)
    simulation.submit(10, 100)
    simulation.scheduler.commit(simulation.scheduler.plan(), 0.03, {})
    simulation.submit(5000)
    assert max(simulation.step().load.tokens for _ in range(5)) <= 2 * TILE
