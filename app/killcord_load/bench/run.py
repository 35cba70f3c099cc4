"""Runs a plan: one measurement at a time, the servers in turn."""

from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import get_args

import trio

from killcord import KillcordError
from killcord_load.bench.measuring import BenchServer, Measurement, TrialSetup
from killcord_load.bench.plan import BenchPlan, Target
from killcord_load.bench.results import BenchReport, Miss, ServerFacts, Trial, summarise
from killcord_load.bench.workloads import WORKLOADS, Variant
from killcord_load.client.client import Client
from killcord_load.client.errors import HttpError, RequestFailed
from killcord_load.text.writer import Writer

_UNSUPPORTED = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.NOT_IMPLEMENTED,
)


class Benchmark:
    """`report` gives what has been measured so far, however `run` ended."""

    def __init__(self, plan: BenchPlan, on_trial: Callable[[Trial], None] = lambda trial: None) -> None:
        self.trials: list[Trial] = []
        self._plan = plan
        self._on_trial = on_trial
        self._servers: dict[Variant, dict[str, BenchServer]] = {}  # then by label
        self._facts: list[ServerFacts] = []
        self._maybe_busy: list[BenchServer] = []

    async def run(self) -> None:
        plan = self._plan
        workloads = [WORKLOADS[name] for name in plan.workloads]
        for variant in get_args(Variant):
            if writer_types := dict.fromkeys(it.writer_type for it in workloads if it.variant == variant):
                for target in plan.targets:
                    await self._prepare(target, variant, writer_types)
        targets = list(plan.targets)
        for repeat in range(plan.repeats):
            first = repeat % len(targets)  # no server always goes first
            for name in plan.workloads:
                for target in targets[first:] + targets[:first]:
                    if not self._has_missed(name, target.label):
                        outcome = await self._trial(name, target, repeat)
                        self.trials.append(Trial(name, target.label, repeat, outcome))
                        self._on_trial(self.trials[-1])

    def report(self) -> BenchReport:
        return summarise(self._plan, self._facts, self.trials)

    async def _prepare(self, target: Target, variant: Variant, writer_types: Iterable[type[Writer]]) -> None:
        if (address := target.addresses.get(variant)) is None:
            return
        timing, client = self._plan.timing, Client(address, target.fields, api_key=target.api_key)
        try:
            with trio.fail_after(timing.limit_seconds):
                server = await BenchServer.prepare(client, timing.poll_seconds, writer_types)
        except RequestFailed as error:
            raise KillcordError(f"{target.label}: {error}") from None
        except trio.TooSlowError:
            raise KillcordError(f"{address} did not answer within {timing.limit_seconds:g} s") from None
        self._servers.setdefault(variant, {})[target.label] = server
        self._maybe_busy.append(server)
        model, characters = server.client.fields.get("model"), server.scale.characters_per_token
        hybrid = variant.endswith("hybrid")
        self._facts.append(
            ServerFacts(target.label, str(address), hybrid, model, characters, server.streams_usage, variant)
        )

    def _has_missed(self, name: str, label: str) -> bool:
        outcomes = (trial.outcome for trial in self.trials if (trial.workload, trial.label) == (name, label))
        return any(isinstance(outcome, Miss) for outcome in outcomes)

    async def _trial(self, name: str, target: Target, repeat: int) -> Measurement | Miss:
        plan, workload = self._plan, WORKLOADS[name]
        if option := target.lacks(name):
            return Miss("skipped", f"it has no {option}")
        servers = self._servers[workload.variant]
        await self._wait_for_quiet()
        self._maybe_busy.append(servers[target.label])
        # One scale for all, so that all get the same prompts.
        scale = next(iter(servers.values())).scales[workload.writer_type]
        writer = workload.writer_type(f"{plan.seed}/{name}/{repeat}", scale)
        setup = TrialSetup(servers[target.label], writer, plan.timing, target.restart_command)
        outcome: Measurement | Miss = Miss("failed", f"it took over {plan.timing.limit_seconds:g} s")
        try:
            with trio.move_on_after(plan.timing.limit_seconds):
                outcome = await workload.run(setup)
        except* KillcordError as errors:
            outcome = _miss(errors)
        return outcome

    async def _wait_for_quiet(self) -> None:
        """Servers share a machine, so one that is still busy would spoil the figures of all."""
        limit = self._plan.timing.limit_seconds
        while self._maybe_busy:
            server = self._maybe_busy.pop()
            with trio.move_on_after(limit) as waiting:
                await server.quiet.wait()
            if waiting.cancelled_caught:
                raise KillcordError(f"{server.client.address} is still busy after {limit:g} s")


def _miss(error: BaseException) -> Miss:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    unsupported = isinstance(error, HttpError) and error.status in _UNSUPPORTED
    return Miss("unsupported" if unsupported else "failed", str(error))
