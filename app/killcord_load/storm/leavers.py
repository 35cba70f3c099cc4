"""Sends the clients that hang up, and counts what became of them."""

from itertools import islice

import trio
from trio_util import RepeatedEvent

from killcord_load.client.errors import RequestFailed, TimedOut
from killcord_load.client.receiving import ReceivedReply
from killcord_load.leaving import come_and_go
from killcord_load.storm.plan import StormPlan
from killcord_load.storm.report import LeaverCounts
from killcord_load.storm.script import Visit, kinds_of, script
from killcord_load.storm.timeline import Timeline
from killcord_load.storm.warm_up import StormTarget

_TRIES_FOR_A_HANGUP = 4  # one that is refused or answered is made up for, but not for ever
_GRACE_SECONDS = 2  # for one that is still connecting or sending when it should have left


class Leavers:
    def __init__(self, plan: StormPlan, target: StormTarget, timeline: Timeline) -> None:
        self.kinds = {kind: LeaverCounts(*kind) for kind in kinds_of(plan, target.ways)}
        self._plan = plan
        self._target = target
        self._timeline = timeline
        self._sockets = trio.Semaphore(plan.concurrency)
        self._present: set[int] = set()  # those who have yet to leave
        self._someone_left = RepeatedEvent()

    @property
    def hangups(self) -> int:
        return sum(kind.hangups for kind in self.kinds.values())

    async def send(self, nursery: trio.Nursery) -> None:
        """Returns when the last has left. Those that keep their sockets for a while stay in the nursery."""
        plan, start = self._plan, trio.current_time()
        end = start + plan.longest_seconds
        visits = script(plan, self._target.ways, self._target.prompts)
        most_tries = plan.hangups and plan.hangups * _TRIES_FOR_A_HANGUP
        with trio.move_on_at(end):
            for index, visit in enumerate(islice(visits, most_tries)):
                if not await self._another_is_needed():
                    break
                await trio.sleep_until(start + visit.arrival_seconds)
                await self._sockets.acquire()
                self._present.add(index)
                nursery.start_soon(self._visit, index, visit, end)
        while self._present:
            await self._someone_left.wait()

    async def _another_is_needed(self) -> bool:
        while self._plan.hangups and self.hangups + len(self._present) >= self._plan.hangups:
            if not self._present:
                return False
            await self._someone_left.wait()
        return True

    async def _visit(self, index: int, visit: Visit, end: float) -> None:
        leaver, kind = visit.leaver, self.kinds[visit.moment, visit.leaver.way]
        longest_stay = self._plan.timeout_seconds + leaver.patience_seconds + leaver.hold_seconds
        deadline = min(end, trio.current_time() + longest_stay)

        def on_gone(heard: ReceivedReply) -> None:
            if heard.finished:
                kind.answered += 1
            else:
                kind.hangups += 1
                kind.mistimed += bool(heard.text) != leaver.waits_for_text
                self._timeline.add_hangup()
            stuck.deadline += leaver.hold_seconds
            self._remove(index)

        cause = TimedOut.cause
        try:
            with trio.move_on_at(deadline + _GRACE_SECONDS) as stuck:
                await come_and_go(self._target.client, leaver, on_gone, deadline)
        except RequestFailed as error:
            cause = error.cause
        self._sockets.release()
        if index in self._present:
            kind.errors[cause] = kind.errors.get(cause, 0) + 1
            self._remove(index)

    def _remove(self, index: int) -> None:
        self._present.remove(index)
        self._someone_left.set()
