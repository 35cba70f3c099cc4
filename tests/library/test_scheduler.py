"""What users see of the scheduler, on a simulated clock."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import killcord
from killcord.backend.llama.context import LlamaBackend
from killcord.scheduling.cost import Load, StepCost
from killcord.scheduling.scheduler import Scheduler
from killcord.testing import ScriptedBackend
from killcord.values.sequence import Prompt, Sequence
from support.engines import HI, Gate, collect
from support.reuse import prose

SCRIPTED = replace(ScriptedBackend().load(killcord.Settings(), None).info, tile=64, can_export=False)


class Simulation:
    """A step costs a pass through the weights, then each token, then each cell that a token attends to."""

    def __init__(self, slots=16, cells=100_000, token_seconds=0.0002, guess=None, upload_seconds=0, **traits):
        self.model = replace(
            SCRIPTED, kv_tokens=cells, guessed_token_seconds=guess or token_seconds, **traits
        )
        self.scheduler = Scheduler(self.model, killcord.Settings(slots=slots))
        self.admission = self.scheduler.admission
        self.slots = slots
        self.token_seconds = token_seconds
        self.upload_seconds = upload_seconds  # for each large batch, as with weights in host memory
        self.now = 0.0
        self.durations = []
        self.token_times = {}
        self.set_aside = False

    def submit(self, prompt, new=1):
        tokens = np.full(prompt, len(self.token_times), np.int32) if isinstance(prompt, int) else prompt
        sequence = Sequence(Prompt.raw(tokens), new)
        self.token_times[sequence] = []
        self.admission.add(sequence)
        return sequence

    def stream(self, prompt=10):
        stream = self.submit(prompt, 50_000)
        while stream.generated < 20:
            self.step()
        return stream

    def step(self):
        scheduler, admission = self.scheduler, self.admission
        streams = {
            sequence for sequence in admission.running if sequence.state == "decode" and sequence.pending
        }
        plan = scheduler.plan()
        chunks = plan.chunks
        assert chunks or not (admission.running or admission.waiting)
        left_out = streams & set(admission.running) - plan.work.keys()
        assert not left_out or (self.model.mixing_is_dear and not self.set_aside and not plan.load.streams)
        self.set_aside = bool(left_out)
        assert len({chunk.sequence_id for chunk in chunks}) == len(chunks) <= self.slots
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.model.max_batch

        depths = [chunk.start + offset for chunk in chunks for offset in range(len(chunk.tokens))]
        seconds = self.token_seconds * (4 + len(depths) + sum(depths) / 2000)
        self.durations.append(seconds + self.upload_seconds * (len(depths) >= 32))
        self.now += self.durations[-1]
        sampled = {sequence: [0] for sequence, chunk in plan.work.items() if chunk.outputs}
        scheduler.commit(plan, self.durations[-1], sampled)
        assert scheduler.cache.ledger.used <= scheduler.cache.ledger.cells
        for sequence in sampled:
            self.token_times[sequence].append(self.now)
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

    def seconds_for(self, prompt):
        began = self.now
        self.finish(self.submit(prompt))
        return self.now - began

    def longest_gap(self, stream):
        return max(np.diff(self.token_times[stream]))


@pytest.mark.parametrize("guess", [1e-5, 2e-4, 1e-2])
def test_steps_come_to_last_the_target_whatever_the_first_guess(guess):
    simulation = Simulation(token_seconds=0.0002, guess=guess)
    simulation.finish(simulation.submit(12_000))
    settled = simulation.durations[12:-1]
    assert sum(seconds > 0.12 for seconds in settled) <= 3  # which show that larger batches gain nothing
    assert max(settled) < 0.3
    assert sum(settled) / len(settled) > 0.05  # Batches double, so most fall short.


@pytest.mark.parametrize("mixing_is_dear", [False, True])
@pytest.mark.parametrize(
    ("token_seconds", "upload_seconds"), [(0.0002, 0), (0.002, 0), (0.05, 0), (0.001, 0.5)]
)
def test_a_prompt_beside_a_stream_takes_little_longer_than_in_the_largest_batches(
    token_seconds, upload_seconds, mixing_is_dear
):
    costs = {
        "token_seconds": token_seconds,
        "upload_seconds": upload_seconds,
        "mixing_is_dear": mixing_is_dear,
    }
    at_best = Simulation(**costs, interruptible=True).seconds_for(8000)
    simulation = Simulation(**costs, tile=1 if upload_seconds else 64)
    simulation.stream(2000)
    assert simulation.seconds_for(8000) < 1.35 * at_best


@pytest.mark.parametrize("mixing_is_dear", [False, True])
def test_where_larger_batches_gain_nothing_a_streams_gaps_keep_to_the_target(mixing_is_dear):
    simulation = Simulation(token_seconds=0.0003, mixing_is_dear=mixing_is_dear)
    stream = simulation.stream(1500)
    simulation.seconds_for(5000)
    simulation.token_times[stream].clear()
    simulation.seconds_for(5000)
    assert simulation.longest_gap(stream) < 0.12


def test_a_stream_goes_on_beside_long_prompts_and_keeps_half_its_speed_if_their_clients_leave():
    def share(leaves):
        simulation = Simulation(token_seconds=0.001)
        stream = simulation.stream(1000)
        began, before = simulation.now, stream.generated
        for _ in range(30):
            prompt = simulation.submit(3000 if leaves else 300)
            while prompt.computed < 300:
                simulation.step()
            if leaves:
                simulation.scheduler.remove(prompt)
        alone = 0.001 * (5 + (stream.length + 1000) / 4000)
        return (stream.generated - before) * alone / (simulation.now - began)

    assert share(leaves=False) > 0.05 and share(leaves=True) > 0.45


def test_requests_that_come_together_start_together():
    simulation, shared = Simulation(token_seconds=0.002), np.full(2000, 7, np.int32)
    questions = [simulation.submit(np.append(shared, [end] * 30), 100) for end in range(10, 20)]
    while not questions[-1].generated:
        simulation.step()
    assert questions[0].generated <= 7


@pytest.mark.parametrize(("depth", "apart"), [(100, False), (2000, True)])
def test_a_prompt_takes_turns_with_streams_that_hold_many_cells(depth, apart):
    simulation = Simulation(mixing_is_dear=True)
    simulation.stream(depth)
    prompt, mixed = simulation.submit(3000), set()
    while prompt.room:
        load = simulation.step().load
        mixed |= {bool(load.streams)} if load.prompt_tokens else set()
    assert mixed == {not apart}


async def test_a_real_engine_on_the_cpu_takes_turns(tiny_model, monkeypatch):
    def step(backend, chunks, step=LlamaBackend.step):
        batches.append([len(chunk.tokens) for chunk in chunks])
        return step(backend, chunks)

    batches = []
    monkeypatch.setattr(LlamaBackend, "step", step)
    async with (
        killcord.open_engine(tiny_model("tiny-llama"), drafts=False) as engine,
        engine.complete("a" * 1500, ignore_eos=True, max_tokens=7000) as stream,
    ):
        await stream.receive()
        batches.clear()
        await collect(engine.complete("b" * 300, max_tokens=1))
        assert engine.status().running == 1
    assert {len(batch) for batch in batches} == {1}
    assert max(batches) > [1]


def test_a_prompt_joins_streams_whose_cells_it_shares():
    simulation, shared = Simulation(mixing_is_dear=True), np.full(3000, 7, np.int32)
    first = simulation.stream(np.append(shared, [1] * 20))
    second = simulation.submit(np.append(shared, [2] * 20))
    assert list(simulation.step().work) == [first, second]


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
        while len(simulation.admission.waiting) < 20:
            simulation.submit(short, 3)

    simulation = Simulation(slots, cells)
    flood()
    simulation.step()
    steps = simulation.finish(simulation.submit(3000), flood)
    assert steps < 20 * 3 + 12 * 3000 / 64


def test_a_long_prompt_gets_its_turn_though_short_ones_use_up_the_prompts_share():
    def flood():
        while len(simulation.admission.waiting) < 20:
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
    assert simulation.admission.running == simulation.admission.waiting == []
    assert simulation.scheduler.cache.status().running_tokens == 0


def test_noisy_small_steps_leave_the_forecast_for_a_large_one_near_the_truth():
    chance, cost = random.Random(0), StepCost(replace(SCRIPTED, guessed_token_seconds=0.001))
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
    for _ in range(5):
        simulation.step()
    assert max(simulation.durations) < 0.3


def test_a_sequence_makes_no_move_that_its_table_lacks():
    sequence = Sequence(Prompt.raw(np.zeros(3, np.int32)), 5)
    for move in (sequence.pause, lambda: sequence.sample([1])):
        with pytest.raises(KeyError):
            move()
    assert (sequence.state, sequence.length) == ("waiting", 3)


async def test_a_lone_prompt_takes_long_steps_until_a_newcomer_interrupts_one():
    gate = Gate()
    backend = ScriptedBackend(interruptible=True, token_seconds=0.001, before_step=gate)
    async with killcord.open_engine(backend) as engine:
        async with engine.complete(prose(1, 1000), max_tokens=5) as long:
            await gate.reached()
            async with engine.chat(HI, max_tokens=1) as short:
                gate.open()
                await short.collect()
            text = (await long.collect()).text
        assert [step.sizes[0] for step in backend.steps][:2] == [512, 21]
        assert max(step.tokens for step in list(backend.steps)[1:]) <= 128
        backend.token_seconds = 0
        assert text == (await collect(engine.complete(prose(1, 1000), max_tokens=5, namespace=None))).text
