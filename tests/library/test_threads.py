"""The number of compute threads, on a simulated machine."""

import itertools

import llama_cpp
import pytest

import killcord
from killcord.backend.llama import machine as real_machine
from killcord.backend.llama.threads import ThreadGovernor
from support.engines import collect

STEP = 0.01


class Machine:
    def __init__(self, cores, cpus):
        self.cpus = cpus
        self.now = self.others = 0.0
        self.governor = ThreadGovernor(cores, cpus, lambda: self.others)

    def run(self, seconds, neighbours=0, yielding=False, step=STEP):
        """The thread count of each step. Yielding neighbours take only what is left to them."""
        counts = []
        for _ in range(round(seconds / step)):
            counts.append(threads := self.governor.threads_for_step(self.now))
            fair = self.cpus - threads if yielding else self.cpus * neighbours / (neighbours + threads)
            self.others += step * min(neighbours, fair)
            self.now += step
            self.governor.step_ended(self.now)
        return counts


@pytest.mark.parametrize(
    ("cores", "cpus", "neighbours", "expected"),
    [(2, 2, 0.3, 2), (2, 2, 1, 1), (2, 2, 9, 1), (8, 8, 3, 5), (8, 16, 3, 8), (4, 64, 50, 4)],
)
def test_threads_make_way_for_neighbours_and_come_back(cores, cpus, neighbours, expected):
    machine = Machine(cores, cpus)
    assert machine.run(1.5, neighbours)[-1] == expected
    assert machine.run(0.6)[-1] == cores


def test_what_others_did_in_a_pause_does_not_count():
    machine = Machine(2, 2)
    machine.run(1)
    machine.now, machine.others = machine.now + 1, machine.others + 2
    assert set(machine.run(1)) == {2}


def test_cores_are_won_back_from_a_neighbour_that_yields():
    machine = Machine(2, 2)
    machine.run(1, neighbours=1)
    assert set(machine.run(10, neighbours=1, yielding=True)[-400:]) == {2}


def test_a_slow_model_makes_way_too():
    assert Machine(8, 8).run(400, neighbours=4, step=10).count(8) <= 2


@pytest.mark.parametrize(("threads", "used"), [(None, {1, 2}), (2, {2})])
async def test_a_real_model_follows_the_governor_unless_its_threads_are_given(
    tiny_model, monkeypatch, threads, used
):
    def process(context, kind, batch, process=llama_cpp.llama_process):
        seen.add(llama_cpp.llama_n_threads(context))
        return process(context, kind, batch)

    seen, advice = set(), itertools.cycle([2, 1])
    monkeypatch.setattr(real_machine, "cores", lambda: 2)
    monkeypatch.setattr(ThreadGovernor, "threads_for_step", lambda *_: next(advice))
    monkeypatch.setattr(llama_cpp, "llama_process", process)
    async with killcord.open_engine(tiny_model("tiny-llama"), threads=threads) as engine:
        await collect(engine.complete("a boat", max_tokens=4, ignore_eos=True))
    assert seen == used
