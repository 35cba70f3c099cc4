"""The number of compute threads, on a simulated machine."""

import pytest

from killcord.backend.llama.threads import ThreadGovernor

STEP = 0.01


class Machine:
    def __init__(self, cores, cpus):
        self.cpus = cpus
        self.now = self.others = 0.0
        self.governor = ThreadGovernor(cores, cpus, lambda: self.others)

    def run(self, seconds, neighbours=0, yielding=False):
        """The thread count of each step. Yielding neighbours take only what is left to them."""
        counts = []
        for _ in range(round(seconds / STEP)):
            counts.append(threads := self.governor.threads_for_step(self.now))
            fair = self.cpus - threads if yielding else self.cpus * neighbours / (neighbours + threads)
            self.others += STEP * min(neighbours, fair)
            self.now += STEP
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
