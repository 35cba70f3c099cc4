"""The options of `killcord bench` -> a plan, or one line that says what is wrong with them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any

from killcord import KillcordError
from killcord_load.bench.measuring import Timing
from killcord_load.bench.workloads import WORKLOADS, Variant
from killcord_load.client.wire import Address
from killcord_load.options import DAY, KEY_VARIABLE, SEED_FLAG, Option, comma_separated, json_object, new_seed

MAX_TARGETS = 16

_WORKLOADS_HELP = f"From: {', '.join(WORKLOADS)}. Separate them with commas."


def _variant_option(variant: Variant, difference: str) -> Option:
    names = ", ".join(name for name, workload in WORKLOADS.items() if workload.variant == variant)
    return Option(f"That server with {difference}, for {names}.", f"--{variant}", metavar="LABEL=URL")


@dataclass(frozen=True, slots=True, repr=False)  # a repr would show the keys
class BenchOptions:
    urls: Annotated[
        list[str], Option("OpenAI-compatible servers, each as URL or LABEL=URL.", metavar="URL...")
    ]
    _: KW_ONLY
    workloads: Annotated[
        list[str], Option(_WORKLOADS_HELP, "--workload", "-w", metavar="NAMES", show_default="all")
    ] = field(default_factory=list)
    hybrids: Annotated[list[str], _variant_option("hybrid", "a hybrid model")] = field(default_factory=list)
    windows: Annotated[list[str], _variant_option("window", "a sliding-window model")] = field(
        default_factory=list
    )
    large: Annotated[list[str], _variant_option("large", "a larger model")] = field(default_factory=list)
    large_drafts: Annotated[
        list[str], _variant_option("large-draft", "the larger model and a draft model")
    ] = field(default_factory=list)
    small_pools: Annotated[list[str], _variant_option("small-pool", "a pool of 8,192 tokens")] = field(
        default_factory=list
    )
    small_pool_hybrids: Annotated[
        list[str], _variant_option("small-pool-hybrid", "a hybrid model and that pool")
    ] = field(default_factory=list)
    restarts: Annotated[
        list[str],
        Option(
            "A shell command that stops and starts that server, for restart.",
            "--restart",
            metavar="LABEL=COMMAND",
        ),
    ] = field(default_factory=list)
    baseline: Annotated[
        str | None, Option("What ratios refer to.", metavar="LABEL", show_default="the first")
    ] = None
    repeats: Annotated[int, Option("Runs of each workload on each server.", min=1, max=100)] = 3
    seed: Annotated[int | None, Option("Decides the prompts.", **SEED_FLAG)] = None
    fields: Annotated[
        list[str], Option("More fields for that server's requests.", "--fields", metavar="LABEL=JSON")
    ] = field(default_factory=list)
    api_keys: Annotated[
        list[str], Option("That server's API key.", "--api-key", metavar="LABEL=KEY", envvar=KEY_VARIABLE)
    ] = field(default_factory=list)
    timeout: Annotated[float, Option("Seconds for one measurement, or one wait for quiet.", max=DAY)] = 600


@dataclass(frozen=True, slots=True)
class Target:
    """One column of the results: a server program, and where each variant of it listens."""

    label: str
    addresses: Mapping[Variant, Address]
    restart_command: str | None = field(default=None, repr=False)
    fields: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)

    def lacks(self, name: str) -> str | None:
        """What the options would have to give for this workload."""
        workload = WORKLOADS[name]
        if workload.variant not in self.addresses:
            return f"--{workload.variant}"
        return "--restart" if workload.restarts and not self.restart_command else None


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchPlan:
    targets: Sequence[Target]
    baseline: str
    workloads: Sequence[str]
    seed: int
    repeats: int
    timing: Timing


def read_plan(options: BenchOptions) -> BenchPlan:
    if not options.timeout > 0:
        raise KillcordError("--timeout must be a number of seconds above 0")
    targets = _targets(options.urls)
    variants: dict[Variant, list[str]] = {
        "main": [],
        "hybrid": options.hybrids,
        "window": options.windows,
        "large": options.large,
        "large-draft": options.large_drafts,
        "small-pool": options.small_pools,
        "small-pool-hybrid": options.small_pool_hybrids,
    }
    for variant, arguments in variants.items():
        for label, url in _by_label(f"--{variant}", arguments, targets):
            addresses = {**targets[label].addresses, variant: Address.parse(url)}
            targets[label] = replace(targets[label], addresses=addresses)
        _refuse_twins([it.addresses[variant] for it in targets.values() if variant in it.addresses])
    for argument in options.restarts:
        label, command = _labelled("--restart", "COMMAND", argument, targets)
        targets[label] = replace(targets[label], restart_command=command)
    for label, text in _by_label("--fields", options.fields, targets):
        targets[label] = replace(targets[label], fields={**targets[label].fields, **json_object(text)})
    for argument in options.api_keys:
        label, key = _labelled("--api-key", "KEY", argument, targets)
        targets[label] = replace(targets[label], api_key=key)
    if options.baseline is not None:
        _require_label("--baseline", options.baseline, targets)
    return BenchPlan(
        targets=list(targets.values()),
        baseline=options.baseline or next(iter(targets)),
        workloads=_workloads(options.workloads, targets.values()),
        seed=new_seed() if options.seed is None else options.seed,
        repeats=options.repeats,
        timing=Timing(limit_seconds=options.timeout),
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
        targets[label] = Target(label, {"main": address})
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


def _labelled(option: str, metavar: str, argument: str, labels: Collection[str]) -> tuple[str, str]:
    """A key or a command may have "=" in it, and no part of one may reach a message."""
    label, _, value = argument.partition("=")
    if label in labels:
        return label, value
    if len(labels) > 1:
        raise KillcordError(f"{option} needs LABEL={metavar}, with one of the labels {', '.join(labels)}")
    return next(iter(labels)), argument


def _refuse_twins(addresses: Sequence[Address]) -> None:
    for address in addresses:
        if addresses.count(address) > 1:
            raise KillcordError(f"{address} is named twice, and would find its own prompts in its cache")


def _workloads(arguments: Sequence[str], targets: Collection[Target]) -> list[str]:
    possible = [name for name in WORKLOADS if not all(target.lacks(name) for target in targets)]
    names = [name for argument in arguments for name in comma_separated(argument)]
    for name in names:
        if name not in WORKLOADS:
            raise KillcordError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
        if name not in possible:
            raise KillcordError(f"{name} needs {next(iter(targets)).lacks(name)} for at least one server")
    return list(dict.fromkeys(names)) or possible
