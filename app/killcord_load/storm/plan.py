"""What one storm is to do, and what the server must meet. Each field is a flag of `killcord storm`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Annotated, Any, get_args

from killcord_load.client.values import Api
from killcord_load.client.wire import Address
from killcord_load.leaving import Way
from killcord_load.options import DAY, KEY_VARIABLE, SEED_FLAG, Option, check_options, json_object, new_seed

MOMENTS = ("queued", "prefill", "stream", "unstreamed", "upload")
WAYS: tuple[Way, ...] = get_args(Way)
RESULTS_PANEL = "The results"

_DEFAULT_SECONDS = 20.0
_DEFAULT_SECONDS_FOR_A_COUNT = 3600.0
_EITHER_DEFAULT = f"{_DEFAULT_SECONDS:g}, or {_DEFAULT_SECONDS_FOR_A_COUNT:g} with --hangups"
_TOKENS, _WAIT, _SPAN = (1, 10**6), (0, DAY), (0.01, DAY)

_server = partial(Option, rich_help_panel="The server")
_storm = partial(Option, rich_help_panel="The storm")
_clients = partial(Option, rich_help_panel="The clients")
_results = partial(Option, rich_help_panel=RESULTS_PANEL)


@dataclass(frozen=True, slots=True)
class StormPlan:
    """The storm ends at `hangups` or after `seconds`, whichever comes first."""

    url: Annotated[str, Option("An OpenAI- or Anthropic-compatible server.", metavar="URL")]
    _: KW_ONLY
    api: Annotated[Api, _server("The API to speak.")] = "openai"
    api_key: Annotated[str | None, _server("Its API key.", envvar=KEY_VARIABLE)] = field(
        default=None, repr=False
    )
    fields: Annotated[
        Mapping[str, Any], _server("More fields for each request.", metavar="JSON", parse=json_object)
    ] = field(default_factory=dict)
    read_status: Annotated[
        bool, _server("Read its own figures. Not behind a balancer.", "--status/--no-status")
    ] = True

    hangups: Annotated[int | None, _storm("End after so many hang-ups.", between=(1, 10**7))] = None
    seconds: Annotated[
        float | None, _storm("End after so long.", between=_SPAN, show_default=_EITHER_DEFAULT)
    ] = None
    rate: Annotated[float, _storm("Leavers a second.", between=(0.01, 10**5))] = 4.0
    burst: Annotated[int, _storm("Leavers that arrive together.", between=(1, 10**4))] = 1
    concurrency: Annotated[int, _storm("The most sockets that leavers have open.", between=(1, 10**4))] = 64
    moments: Annotated[Sequence[str], _storm("When they leave.", among=MOMENTS)] = MOMENTS
    ways: Annotated[Sequence[str], _storm("How they leave.", among=WAYS)] = WAYS
    seed: Annotated[int, _storm("Decides who comes when.", **SEED_FLAG)] = field(default_factory=new_seed)
    baseline_seconds: Annotated[float, _storm("Of calm before the storm.", between=_SPAN)] = 5.0

    patients: Annotated[int, _clients("Clients that wait for every reply.", between=(1, 256))] = 2
    patient_tokens: Annotated[int, _clients("The length of their replies.", between=_TOKENS)] = 64
    leaver_tokens: Annotated[int, _clients("The length that leavers ask for.", between=_TOKENS)] = 1000
    prompt_tokens: Annotated[int, _clients("The length of a prompt.", between=_TOKENS)] = 40
    prefill_tokens: Annotated[int, _clients("That of a prompt left in prefill.", between=_TOKENS)] = 1000
    patience_seconds: Annotated[float, _clients("The longest that a leaver waits.", between=_WAIT)] = 0.5
    hold_seconds: Annotated[float, _clients("How long one that does not close stays.", between=_WAIT)] = 1.0
    timeout_seconds: Annotated[float, _clients("For warm-up, one reply, and recovery.", between=_SPAN)] = 60.0

    min_share: Annotated[float, _results("Fail below this share of the baseline.", between=(0, 1))] = 0.0
    max_recovery_seconds: Annotated[float, _results("Fail if recovery takes longer.", between=_WAIT)] = 3.0
    # The default outlasts an idle thread of trio's, which stays for 10 seconds.
    settle_seconds: Annotated[float, _results("What is held for longer has leaked.", between=_WAIT)] = 15.0

    def __post_init__(self) -> None:
        Address.parse(self.url)
        check_options(self)

    @property
    def longest_seconds(self) -> float:
        return self.seconds or (_DEFAULT_SECONDS_FOR_A_COUNT if self.hangups else _DEFAULT_SECONDS)
