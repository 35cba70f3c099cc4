"""The options of `killcord bench` -> a plan, or one line that says what is wrong with them."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from killcord import KillcordError
from killcord_load.bench.measuring import Timing
from killcord_load.bench.workloads import WORKLOADS
from killcord_load.client.wire import Address
from killcord_load.terminal import json_object

MAX_TARGETS = 16


@dataclass(frozen=True, slots=True)
class Target:
    """One column of the results. `hybrid` is the same server program with a hybrid model loaded."""

    label: str
    address: Address
    hybrid: Address | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchPlan:
    targets: Sequence[Target]
    baseline: str
    workloads: Sequence[str]
    seed: int
    repeats: int
    timing: Timing


def read_plan(
    urls: Sequence[str],
    *,
    hybrids: Sequence[str] = (),
    fields: Sequence[str] = (),
    api_keys: Sequence[str] = (),
    workloads: Sequence[str] = (),
    baseline: str | None = None,
    seed: int | None = None,
    repeats: int = 1,
    limit_seconds: float = Timing().limit_seconds,
) -> BenchPlan:
    if not limit_seconds > 0:
        raise KillcordError("--timeout must be a number of seconds above 0")
    targets = _targets(urls)
    for label, url in _by_label("--hybrid", hybrids, targets):
        targets[label] = replace(targets[label], hybrid=Address.parse(url))
    for label, text in _by_label("--fields", fields, targets):
        targets[label] = replace(targets[label], fields={**targets[label].fields, **json_object(text)})
    for argument in api_keys:
        label, key = _labelled_key(argument, targets)
        targets[label] = replace(targets[label], api_key=key)
    _refuse_twins([target.address for target in targets.values()])
    _refuse_twins([target.hybrid for target in targets.values() if target.hybrid])
    if baseline is not None:
        _require_label("--baseline", baseline, targets)
    return BenchPlan(
        targets=list(targets.values()),
        baseline=baseline or next(iter(targets)),
        workloads=_workloads(workloads, have_hybrid=bool(hybrids)),
        seed=secrets.randbelow(10**9) if seed is None else seed,
        repeats=repeats,
        timing=Timing(limit_seconds=limit_seconds),
    )


def _targets(urls: Sequence[str]) -> dict[str, Target]:
    if not 1 <= len(urls) <= MAX_TARGETS:
        raise KillcordError(f"name from 1 to {MAX_TARGETS} servers, not {len(urls)}")
    targets: dict[str, Target] = {}
    for label, url in map(_split_label, urls):
        address = Address.parse(url)
        label = label or address.authority + address.root
        if not label.isprintable():
            raise KillcordError(f"the label {label!r} cannot be printed")
        if label in targets:
            raise KillcordError(f"two servers have the label {label}")
        targets[label] = Target(label, address)
    return targets


def _split_label(argument: str) -> tuple[str, str]:
    label, equals, rest = argument.partition("=")
    is_label = equals and "://" not in label and "{" not in label
    return (label, rest) if is_label else ("", argument)


def _by_label(option: str, arguments: Sequence[str], labels: Collection[str]) -> Iterator[tuple[str, str]]:
    for label, value in map(_split_label, arguments):
        if not label and len(labels) == 1:
            (label,) = labels
        _require_label(option, label, labels)
        yield label, value


def _require_label(option: str, label: str, labels: Collection[str]) -> None:
    if label not in labels:
        raise KillcordError(f"{option} needs one of the labels {', '.join(labels)}, not {label!r}")


def _labelled_key(argument: str, labels: Collection[str]) -> tuple[str, str]:
    """A key may have "=" in it, and no part of one may reach a message."""
    label, _, key = argument.partition("=")
    if label in labels:
        return label, key
    if len(labels) > 1:
        raise KillcordError(f"--api-key needs LABEL=KEY, with one of the labels {', '.join(labels)}")
    return next(iter(labels)), argument


def _refuse_twins(addresses: Sequence[Address]) -> None:
    for address in addresses:
        if addresses.count(address) > 1:
            raise KillcordError(f"{address} is named twice, and would find its own prompts in its cache")


def _workloads(arguments: Sequence[str], have_hybrid: bool) -> list[str]:
    names = [name.strip() for argument in arguments for name in argument.split(",")]
    for name in names:
        if name not in WORKLOADS:
            raise KillcordError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
        if WORKLOADS[name].hybrid and not have_hybrid:
            raise KillcordError(f"{name} needs --hybrid, the URL of a server with a hybrid model loaded")
    possible = [name for name, workload in WORKLOADS.items() if have_hybrid or not workload.hybrid]
    return list(dict.fromkeys(names)) or possible
