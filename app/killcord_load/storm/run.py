"""One storm: warm-up, baseline, the storm proper, recovery, and a look at what is left."""

from collections import Counter
from collections.abc import Callable, Iterator

import trio
from trio_util import run_and_cancelling

from killcord import KillcordError
from killcord_load.storm.leavers import Leavers
from killcord_load.storm.patients import Patients
from killcord_load.storm.plan import StormPlan
from killcord_load.storm.report import Phase, StormProgress, StormReport, judge
from killcord_load.storm.timeline import Timeline
from killcord_load.storm.warm_up import StormTarget, warm_up
from killcord_load.storm.watch import ServerWatch, leaks

_PROGRESS_SECONDS = 0.1


async def run_storm(
    plan: StormPlan, on_progress: Callable[[StormProgress], None] = lambda progress: None
) -> StormReport:
    """Raises KillcordError if the server fails undisturbed. What it does in the storm is in the report."""
    on_progress(StormProgress("warm-up"))
    target = await warm_up(plan)
    watch = ServerWatch(plan, target.client)
    await watch.look_before()
    storm = _Storm(plan, target, watch)
    await storm.run(on_progress)
    await watch.look_after()
    return judge(storm.report(), plan)


class _Storm:
    def __init__(self, plan: StormPlan, target: StormTarget, watch: ServerWatch) -> None:
        self._plan = plan
        self._target = target
        self._watch = watch
        self._timeline = Timeline()
        self._patients = Patients(plan, target, self._timeline)
        self._leavers = Leavers(plan, target, self._timeline)
        self._recovery_seconds: float | None = None

    async def run(self, on_progress: Callable[[StormProgress], None]) -> None:
        patients = self._patients
        async with (
            run_and_cancelling(self._watch.follow, self._timeline),
            run_and_cancelling(self._tell_progress, on_progress),
            trio.open_nursery() as clients,
        ):
            clients.start_soon(patients.run)
            await trio.sleep(self._plan.baseline_seconds)
            await patients.yet_to_hear.wait_value(frozenset())
            if patients.usual_seconds is not None:
                self._begin("storm", on_progress)
                await self._leavers.send(clients)
                self._begin("recovery", on_progress)
                await self._time_recovery()
            patients.stop()
        if self._timeline.phase_at(self._timeline.end) == "baseline":
            raise KillcordError(f"no request succeeded even without a storm: {patients.failures[0].message}")
        on_progress(StormProgress("settling", 1.0, self._leavers.hangups, len(patients.failures)))

    def report(self) -> StormReport:
        plan, timeline, patients, watch = self._plan, self._timeline, self._patients, self._watch
        ends = [timeline.starts["storm"], timeline.starts["recovery"], timeline.end]
        phases = {
            phase: patients.figures(phase, end) for phase, end in zip(timeline.starts, ends, strict=True)
        }
        undisturbed = phases["baseline"].tokens_per_second
        return StormReport(
            url=str(self._target.client.address),
            api=plan.api,
            model=self._target.client.fields.get("model"),
            seed=plan.seed,
            started_unix_time=timeline.started_unix_time,
            hangups=self._leavers.hangups,
            share_of_baseline=phases["storm"].tokens_per_second / undisturbed if undisturbed else 0.0,
            recovery_seconds=self._recovery_seconds,
            phases=phases,
            failures=patients.failures,
            failures_by_cause=dict(Counter(failure.cause for failure in patients.failures)),
            kinds=list(self._leavers.kinds.values()),
            skipped=self._target.skipped,
            before=watch.before,
            after=watch.after,
            leaked=leaks(watch.before, watch.after),
            notes=[*self._target.notes, *self._notes()],
            timeline=timeline.points(),
        )

    async def _time_recovery(self) -> None:
        patients, watch, start = self._patients, self._watch, self._timeline.starts["recovery"]
        with trio.move_on_after(self._plan.timeout_seconds):
            await patients.yet_to_recover.wait_value(frozenset())
            if watch.has_load:
                await watch.calm.wait()
            self._recovery_seconds = max(start, patients.held_up_until, watch.busy_until) - start

    def _begin(self, phase: Phase, on_progress: Callable[[StormProgress], None]) -> None:
        self._timeline.begin(phase)
        on_progress(self._progress())

    async def _tell_progress(self, on_progress: Callable[[StormProgress], None]) -> None:
        while True:
            on_progress(self._progress())
            await trio.sleep(_PROGRESS_SECONDS)

    def _progress(self) -> StormProgress:
        plan, now, hangups = self._plan, trio.current_time(), self._leavers.hangups
        phase = self._timeline.phase_at(now)
        by_time = (now - self._timeline.starts["storm"]) / plan.longest_seconds
        share = 1.0 if phase == "recovery" else max(by_time, hangups / plan.hangups if plan.hangups else 0.0)
        return StormProgress(phase, min(share, 1.0), hangups, len(self._patients.failures))

    def _notes(self) -> Iterator[str]:
        if not self._watch.has_load:
            yield "No load figure was read from the server, so recovery rests on the patient clients alone."
        kinds = self._leavers.kinds.values()
        if sum(kind.answered for kind in kinds) > self._leavers.hangups:
            yield "Most leavers had their whole reply first. Ask for more tokens, or less patience."
