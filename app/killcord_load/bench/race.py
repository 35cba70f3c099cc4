"""Runs a plan: one measurement at a time, the servers in turn."""

from collections.abc import Callable
from http import HTTPStatus

import trio

from killcord import KillcordError
from killcord_load.bench.plan import Plan, Target
from killcord_load.bench.results import Miss, Report, ServerFacts, Trial, summarise
from killcord_load.bench.subject import Subject
from killcord_load.bench.workloads import WORKLOADS
from killcord_load.bench.workloads.stage import Sample, Stage
from killcord_load.client.client import Client
from killcord_load.client.errors import Refused, RequestFailed
from killcord_load.text.writer import Writer

_UNSUPPORTED = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.NOT_IMPLEMENTED,
)


class Race:
    """`report` gives what has been measured so far, however `run` ended."""

    def __init__(self, plan: Plan, on_trial: Callable[[Trial], None] = lambda trial: None) -> None:
        self.trials: list[Trial] = []
        self._plan = plan
        self._on_trial = on_trial
        self._subjects: dict[bool, dict[str, Subject]] = {False: {}, True: {}}  # by "is hybrid", then label
        self._facts: list[ServerFacts] = []
        self._maybe_busy: list[Subject] = []

    async def run(self) -> None:
        plan = self._plan
        for hybrid in sorted({WORKLOADS[name].hybrid for name in plan.workloads}):
            for target in plan.targets:
                await self._prepare(target, hybrid)
        labels = [target.label for target in plan.targets]
        for repeat in range(plan.repeats):
            first = repeat % len(labels)  # no server always goes first
            for name in plan.workloads:
                for label in labels[first:] + labels[:first]:
                    if not self._has_missed(name, label):
                        self.trials.append(Trial(name, label, repeat, await self._trial(name, label, repeat)))
                        self._on_trial(self.trials[-1])

    def report(self) -> Report:
        return summarise(self._plan, self._facts, self.trials)

    async def _prepare(self, target: Target, hybrid: bool) -> None:
        if (address := target.hybrid if hybrid else target.address) is None:
            return
        pace, client = self._plan.pace, Client(address, target.fields, api_key=target.api_key)
        try:
            with trio.fail_after(pace.limit_seconds):
                subject = await Subject.prepare(client, pace.poll_seconds)
        except RequestFailed as error:
            raise KillcordError(f"{target.label}: {error}") from None
        except trio.TooSlowError:
            raise KillcordError(f"{address} did not answer within {pace.limit_seconds:g} s") from None
        self._subjects[hybrid][target.label] = subject
        self._maybe_busy.append(subject)
        model, characters = subject.client.fields.get("model"), subject.ruler.characters_per_token
        self._facts.append(
            ServerFacts(target.label, str(address), hybrid, model, characters, subject.streams_usage)
        )

    def _has_missed(self, name: str, label: str) -> bool:
        outcomes = (trial.outcome for trial in self.trials if (trial.workload, trial.label) == (name, label))
        return any(isinstance(outcome, Miss) for outcome in outcomes)

    async def _trial(self, name: str, label: str, repeat: int) -> Sample | Miss:
        plan, workload = self._plan, WORKLOADS[name]
        subjects = self._subjects[workload.hybrid]
        if label not in subjects:
            return Miss("skipped", "it has no --hybrid URL")
        await self._wait_for_quiet()
        self._maybe_busy.append(subjects[label])
        # One ruler for all, so that all get the same prompts.
        ruler = next(iter(subjects.values())).ruler
        stage = Stage(subjects[label], Writer(f"{plan.seed}/{name}/{repeat}", ruler), plan.pace)
        outcome: Sample | Miss = Miss("failed", f"it took over {plan.pace.limit_seconds:g} s")
        try:
            with trio.move_on_after(plan.pace.limit_seconds):
                outcome = await workload.run(stage)
        except* KillcordError as errors:
            outcome = _miss(errors)
        return outcome

    async def _wait_for_quiet(self) -> None:
        """Servers share a machine, so one that is still busy would spoil the figures of all."""
        limit = self._plan.pace.limit_seconds
        while self._maybe_busy:
            subject = self._maybe_busy.pop()
            with trio.move_on_after(limit) as waiting:
                await subject.quiet.wait()
            if waiting.cancelled_caught:
                raise KillcordError(f"{subject.client.address} is still busy after {limit:g} s")


def _miss(error: BaseException) -> Miss:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    unsupported = isinstance(error, Refused) and error.status in _UNSUPPORTED
    return Miss("unsupported" if unsupported else "failed", str(error))
