"""/metrics, for Prometheus."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from killcord import DraftSource, Engine, Observer, Outcome
from killcord_server.hosting import Models

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAUGES = {
    "loaded": "1 while the model is in memory",
    "running": "Sequences that hold a slot",
    "waiting": "Sequences that wait for one",
    "slots": "Sequences that can run at once",
    "kv_pool_tokens": "The size of the KV pool",
    "kv_running_tokens": "Pool cells that running sequences hold",
    "kv_cached_tokens": "Pool cells that only finished sequences hold",
    "checkpoints": "Checkpoints that are kept",
    "checkpoint_bytes": "Their size",
    "cache_ram_bytes": "What has been copied from the pool to RAM",
    "cache_disk_bytes": "The size of the cache's folder",
}
_COUNTERS = {
    "steps": "Batches computed",
    "prompt_tokens": "Prompt tokens computed",
    "cached_tokens": "Prompt tokens taken from the cache",
    "ram_tokens": "Those that were restored from RAM",
    "disk_tokens": "Those that were restored from the disk",
    "generated_tokens": "Tokens generated",
    "abandoned_tokens": "Tokens in steps that were running when their request was cancelled",
    "drafted_tokens": "Guessed tokens that were computed ahead",
    "accepted_tokens": "Those that were right",
    "pauses": "Sequences paused for lack of room",
    "checkpoints_made": "Checkpoints made",
    "checkpoints_evicted": "Checkpoints evicted",
    "checkpoints_restored": "Checkpoints restored",
    "full_recomputations": "Known prompts that were computed from their start",
}

_BY_SOURCE = {"drafted": "Drafted tokens, by where the guess came from", "accepted": "Those that were right"}


class Metrics:
    def __init__(self, dropped_lines: Callable[[], int]) -> None:
        self._dropped_lines = dropped_lines
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        labels = ["model", "outcome", "cause"]
        self._requests = Counter(
            "killcord_requests", "Requests that have ended", labels, registry=self._registry
        )
        self._histograms = [
            Histogram(f"killcord_{name}_seconds", about, ["model"], registry=self._registry, buckets=_SECONDS)
            for name, about in {
                "first_token": "From a request's arrival at the engine to a choice's first token",
                "token_gap": "Between two steps that gave one choice tokens",
                "cancel_to_free": "From a hang-up or other cancellation until the slot was free",
            }.items()
        ]

    def observer(self, model: str) -> Observer:
        return _Observer(self, model, [histogram.labels(model) for histogram in self._histograms])

    def count_request(self, model: str, outcome: str, cause: str) -> None:
        self._requests.labels(model, outcome, cause).inc()

    def exposition(self, models: Models) -> bytes:
        return generate_latest(_Live(models, self._dropped_lines())) + generate_latest(self._registry)


class _Observer(Observer):
    def __init__(self, metrics: Metrics, model: str, histograms: list[Histogram]) -> None:
        self._metrics = metrics
        self._model = model
        self._first_token, self._gap, self._freed = histograms

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def gap(self, seconds: float) -> None:
        self._gap.observe(seconds)

    def freed(self, seconds: float) -> None:
        self._freed.observe(seconds)

    def ended(self, outcome: Outcome, cause: str) -> None:
        self._metrics.count_request(self._model, outcome, cause)


@dataclass(frozen=True)
class _Live:
    models: Models
    dropped_lines: int

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "killcord_dropped_log_lines", "Lines that the output did not take", self.dropped_lines
        )
        gauges = {model.name: _gauges(model.engine) for model in self.models.all}
        totals = {model.name: model.totals() for model in self.models.all}
        for family, names, figures in (
            (GaugeMetricFamily, _GAUGES, gauges),
            (CounterMetricFamily, _COUNTERS, totals),
        ):
            for name, about in names.items():
                metric = family(f"killcord_{name}", about, labels=["model"])
                for model, values in figures.items():
                    metric.add_metric([model], values.get(name, 0))
                yield metric
        for name, about in _BY_SOURCE.items():
            metric = CounterMetricFamily(f"killcord_source_{name}_tokens", about, labels=["model", "source"])
            for (model, values), source in product(totals.items(), get_args(DraftSource)):
                metric.add_metric([model, source], values[f"{source}_{name}"])
            yield metric


def _gauges(engine: Engine | None) -> dict[str, int]:
    if engine is None:
        return {}
    status = engine.status()
    return {
        "loaded": 1,
        "running": status.running,
        "waiting": status.waiting,
        "slots": engine.info.slots,
        "kv_pool_tokens": engine.info.kv_tokens,
        "kv_running_tokens": status.cache.running_tokens,
        "kv_cached_tokens": status.cache.cached_tokens,
        "checkpoints": status.cache.checkpoints,
        "checkpoint_bytes": status.cache.checkpoint_bytes,
        "cache_ram_bytes": status.cache.ram_bytes,
        "cache_disk_bytes": status.cache.disk_bytes,
    }
