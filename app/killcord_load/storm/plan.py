"""What one storm is to do, and what the server must meet."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, get_args

from killcord import KillcordError
from killcord_load.client.values import Api
from killcord_load.client.wire import Address
from killcord_load.leaving import Way

MOMENTS = ("queued", "prefill", "stream", "unstreamed", "upload")
WAYS: tuple[Way, ...] = get_args(Way)

_DEFAULT_SECONDS = 20.0
_DEFAULT_SECONDS_FOR_A_COUNT = 3600.0
_DAY = 86_400
_RANGES = (
    ("hangups", 1, 10**7),
    ("seconds", 0.01, _DAY),
    ("rate", 0.01, 10**5),
    ("burst", 1, 10**4),
    ("concurrency", 1, 10**4),
    ("patients", 1, 256),
    ("patient_tokens", 1, 10**6),
    ("leaver_tokens", 1, 10**6),
    ("prompt_tokens", 1, 10**6),
    ("prefill_tokens", 1, 10**6),
    ("patience_seconds", 0, _DAY),
    ("hold_seconds", 0, _DAY),
    ("baseline_seconds", 0.01, _DAY),
    ("settle_seconds", 0, _DAY),
    ("timeout_seconds", 0.01, _DAY),
    ("min_share", 0, 1),
    ("max_recovery_seconds", 0, _DAY),
)


@dataclass(frozen=True, slots=True)
class StormPlan:
    """The storm ends at `hangups` or after `seconds`, whichever comes first."""

    url: str
    _: KW_ONLY
    api: Api = "openai"
    api_key: str | None = field(default=None, repr=False)
    fields: Mapping[str, Any] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbelow(10**9))
    hangups: int | None = None
    seconds: float | None = None
    rate: float = 4.0  # leavers a second
    burst: int = 1  # leavers that arrive together
    concurrency: int = 64  # leavers' sockets that are open at once
    moments: Sequence[str] = MOMENTS
    ways: Sequence[str] = WAYS
    patients: int = 2
    patient_tokens: int = 64
    leaver_tokens: int = 1000
    prompt_tokens: int = 40
    prefill_tokens: int = 1000  # the prompt of those who leave in prefill
    patience_seconds: float = 0.5  # the longest; the shortest is a tenth of it
    hold_seconds: float = 1.0
    baseline_seconds: float = 5.0
    settle_seconds: float = 15.0  # trio keeps an idle thread for 10
    timeout_seconds: float = 60.0
    read_status: bool = True
    min_share: float = 0.0
    max_recovery_seconds: float = 3.0

    def __post_init__(self) -> None:
        Address.parse(self.url)
        _require_among("api", [self.api], get_args(Api))
        _require_among("moments", self.moments, MOMENTS)
        _require_among("ways", self.ways, WAYS)
        for name, least, most in _RANGES:
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise KillcordError(f"{name} must be from {least} to {most}, not {value}")

    @property
    def longest_seconds(self) -> float:
        return self.seconds or (_DEFAULT_SECONDS_FOR_A_COUNT if self.hangups else _DEFAULT_SECONDS)


def _require_among(name: str, chosen: Sequence[str], known: Sequence[str]) -> None:
    if not chosen or not set(chosen) <= set(known):
        raise KillcordError(f"{name} must be among {', '.join(known)}, not {','.join(chosen)!r}")
