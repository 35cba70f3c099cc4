"""What can be asked of a model. A request that exists is valid, as far as can be told without one."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import Any, Self

from killcord.values.checks import (
    json_object,
    not_flag,
    not_integer,
    not_number,
    not_offsets,
    not_text,
    refuse,
)
from killcord.values.messages import Message, in_order_of_calls, read_messages
from killcord.values.outputs import Output, read_output
from killcord.values.tools import Tool, ToolChoice, read_tool_choice, read_tools

MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_BIASES = 32_768
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_NAMESPACE_LENGTH = 1024
MAX_OPTIONS_SIZE = 256 * 1024
_OWN_VARIABLES = frozenset(
    {
        "messages",
        "tools",
        "add_generation_prompt",
        "bos_token",
        "eos_token",
        "raise_exception",
        "strftime_now",
    }
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options that chats and completions share. See docs/library.md."""

    max_tokens: int | None = None
    # None leaves each of these five to the model: see `Sampling`.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    n: int = 1
    logprobs: int | None = None
    ignore_eos: bool = False
    namespace: str | None = ""
    output: Output | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", () if self.stop is None else _as_tuple(self.stop))
        _refuse(
            max_tokens=self.max_tokens is not None and not_integer(self.max_tokens, 1),
            temperature=self.temperature is not None and not_number(self.temperature, 0, 100),
            top_k=self.top_k is not None and not_integer(self.top_k, 0),
            top_p=self.top_p is not None and not_number(self.top_p, 0, 1),
            min_p=self.min_p is not None and not_number(self.min_p, 0, 1),
            repeat_penalty=self.repeat_penalty is not None and not_number(self.repeat_penalty, 0.01, 100),
            presence_penalty=not_number(self.presence_penalty, -2, 2),
            frequency_penalty=not_number(self.frequency_penalty, -2, 2),
            logit_bias=self.logit_bias is not None and _not_bias(self.logit_bias),
            seed=self.seed is not None and not_integer(self.seed),
            stop=_not_stops(self.stop),
            namespace=self.namespace is not None and _not_namespace(self.namespace),
            n=not_integer(self.n, 1, MAX_CHOICES),
            logprobs=self.logprobs is not None and not_integer(self.logprobs, 0, MAX_ALTERNATIVES),
        )
        # Copied, since the worker thread reads it later.
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        object.__setattr__(self, "output", read_output(self.output))

    @property
    def size(self) -> int:
        """Roughly the characters of its prompt."""
        return 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(stop for stop in self.stop if stop)


@dataclass(frozen=True, slots=True)
class Sampling:
    """What holds where a request does not say. These are llama.cpp's, for a model that does not either."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_window: int = 64  # the latest tokens that `repeat_penalty` concerns, or -1 for all

    def of(self, request: Request) -> Self:
        given: Any = {name: getattr(request, name, None) for name in self.__dataclass_fields__}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class ChatRequest(Request):
    """The next assistant turn of a conversation, given as `Message`s or OpenAI-style dicts."""

    messages: Sequence[Message | Mapping[str, Any]]
    _: KW_ONLY
    tools: Sequence[Tool | Mapping[str, Any]] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_last: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    conversation: tuple[Message, ...] = field(init=False, repr=False, compare=False)
    functions: tuple[Tool, ...] = field(init=False, repr=False, compare=False)  # the tools, checked
    _size: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "conversation", in_order_of_calls(read_messages(self.messages)))
        object.__setattr__(self, "functions", read_tools(self.tools))
        object.__setattr__(self, "tool_choice", read_tool_choice(self.tool_choice, self.functions))
        given = {} if self.template_options is None else self.template_options
        options = json_object(given, "template_options", MAX_OPTIONS_SIZE)
        object.__setattr__(self, "template_options", options)
        taken = sorted(options.keys() & _OWN_VARIABLES)
        _refuse(
            parallel_tool_calls=not_flag(self.parallel_tool_calls),
            reasoning=self.reasoning is not None and not_flag(self.reasoning),
            reasoning_effort=self.reasoning_effort is not None and _not_effort(self.reasoning_effort),
            reasoning_budget=self.reasoning_budget is not None and not_integer(self.reasoning_budget, 0),
            continue_last=not_flag(self.continue_last) or (self.continue_last and self._not_continuable()),
            template_options=bool(taken) and f"cannot set {', '.join(taken)}",
        )
        size = sum(m.size for m in self.conversation) + sum(tool.size for tool in self.functions)
        object.__setattr__(self, "_size", size + (len(str(options)) if options else 0))

    @property
    def size(self) -> int:
        return self._size

    @property
    def wants_reasoning(self) -> bool | None:
        """What its three fields come to. None leaves it to the template."""
        if self.reasoning is False or self.reasoning_budget == 0:
            return False
        if self.reasoning is None and self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return self.reasoning

    def _not_continuable(self) -> str | None:
        last = self.conversation[-1]
        if last.role != "assistant" or last.tool_calls or len(self.conversation) < 2:
            return "needs a last message from the assistant, with no tool calls, and a message before it"
        return "cannot go with an output, which is a whole answer" if self.output and last.content else None


@dataclass(frozen=True)
class CompletionRequest(Request):
    """The continuation of raw text, in which control markers count, or of token ids."""

    prompt: str | Sequence[int]
    checkpoints: Sequence[int] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_prompt()

    @property
    def size(self) -> int:
        return len(self.prompt)

    def with_prompt(self, prompt: str | Sequence[int]) -> Self:
        """The same options, which are neither checked nor copied again, for another prompt."""
        request = copy.copy(self)
        object.__setattr__(request, "prompt", prompt)
        request._check_prompt()
        return request

    def _check_prompt(self) -> None:
        if isinstance(self.prompt, str):
            _refuse(prompt=not_text(self.prompt))
        else:
            _refuse(prompt=_not_token_ids(self.prompt))
            object.__setattr__(self, "prompt", tuple(self.prompt))
        _refuse(checkpoints=not_offsets(self.checkpoints, len(self.prompt)))


def _refuse(**complaints: str | bool | None) -> None:
    for name, complaint in complaints.items():
        refuse(name, complaint)


def _not_effort(value: object) -> str | None:
    is_word = isinstance(value, str) and value.isascii() and value.isalpha() and len(value) <= 32
    return None if is_word else "must be a word such as 'low', 'medium' or 'high'"


def _as_tuple(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _not_token_ids(value: object) -> str | None:
    is_list = isinstance(value, Collection) and not isinstance(value, bytes | Mapping)
    if is_list and all(issubclass(kind, Integral) for kind in set(map(type, _as_tuple(value)))):
        return None
    return "must be a string or a list of token ids"


def _not_namespace(value: object) -> str | None:
    too_long = (
        f"is longer than {MAX_NAMESPACE_LENGTH} characters"
        if len(str(value)) > MAX_NAMESPACE_LENGTH
        else None
    )
    return not_text(value) or too_long


def _not_bias(biases: object) -> str | None:
    if not isinstance(biases, Mapping):
        return "must map token ids to numbers"
    if len(biases) > MAX_BIASES:
        return f"has {len(biases)} entries; the limit is {MAX_BIASES}"
    for token, bias in biases.items():
        if complaint := not_integer(token, 0):
            return f"keys are token ids: each {complaint}"
        if complaint := not_number(bias, -100, 100):
            return f"for token {token} {complaint}"
    return None


def _not_stops(value: object) -> str | None:
    stops = _as_tuple(value)
    if len(stops) > MAX_STOP_STRINGS:
        return f"has {len(stops)} strings; the limit is {MAX_STOP_STRINGS}"
    for stop in stops:
        if complaint := not_text(stop):
            return complaint
        if len(str(stop)) > MAX_STOP_LENGTH:
            return f"has a string of {len(str(stop))} characters; the limit is {MAX_STOP_LENGTH}"
    return None
