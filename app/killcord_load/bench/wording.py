"""How figures are spelled, in the table, the chart and the progress lines alike."""

from killcord_load.bench.results import Mean, Miss, Report, Trial
from killcord_load.bench.workloads import WORKLOADS
from killcord_load.terminal import number


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def mean_ratio(mean: Mean, report: Report) -> str:
    whole = mean.workloads == len(report.workloads)
    return times(mean.ratio) + ("" if whole else f" ({mean.workloads} of {len(report.workloads)})")


def caption(report: Report) -> str:
    runs = "one run" if report.repeats == 1 else f"medians of {report.repeats} runs"
    ratios = f"; ratios to {report.baseline}, higher is better" if len(report.labels) > 1 else ""
    return f"Seed {report.seed}, {runs}{ratios}"


def trial_line(trial: Trial, repeats: int) -> str:
    if isinstance(outcome := trial.outcome, Miss):
        result = f"{outcome.kind}: {outcome.reason}"
    else:
        result = f"{number(outcome.figure)} {WORKLOADS[trial.workload].unit}"
    return f"[{trial.repeat + 1}/{repeats}] {trial.workload} on {trial.label}: {result}"
