"""What can be asked of a model. A request that exists is valid, as far as can be told without one."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import Annotated, Any, Self

from msgspec import Meta

from killcord.values.checks import check_fields, checked, json_object, not_text, offsets, refusal, refuse
from killcord.values.errors import InvalidRequest
from killcord.values.messages import Message, in_order_of_calls, read_messages
from killcord.values.outputs import Output, read_output
from killcord.values.tools import Tool, ToolChoice, read_callable, read_tool_choice, read_tools

MAX_OPTIONS_SIZE = 256 * 1024
_Stops = Annotated[tuple[Annotated[str, Meta(max_length=1024)], ...], Meta(max_length=64)]
_Biases = Annotated[
    dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=32_768)
]
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_OWN_VARIABLES |= {"raise_exception", "strftime_now"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options that chats and completions share. This is the only place where one is declared.

    Its `Meta` is its validation, and every HTTP API takes it under the same name.
    """

    max_tokens: Annotated[int | None, Meta(ge=1)] = None
    # None leaves each of these five to the model: see `Sampling`.
    temperature: Annotated[float | None, Meta(ge=0, le=100)] = None
    top_k: Annotated[int | None, Meta(ge=0)] = None
    top_p: Annotated[float | None, Meta(ge=0, le=1)] = None
    min_p: Annotated[float | None, Meta(ge=0, le=1)] = None
    repeat_penalty: Annotated[float | None, Meta(ge=0.01, le=100)] = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    seed: Annotated[int | None, Meta()] = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    logprobs: Annotated[int | None, Meta(ge=0, le=20)] = None
    ignore_eos: Annotated[bool, Meta()] = False
    namespace: Annotated[str | None, Meta(max_length=1024)] = ""
    prediction: Annotated[str | None, Meta()] = None  # what the reply is expected to be, to draft from
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    output: Output | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self._set("stop", checked(stop, _Stops | None, "stop") or ())
        refuse("stop", not_text("".join(self.stop)))
        self._set("logit_bias", checked(self.logit_bias, _Biases | None, "logit_bias") or {})
        self._set("output", read_output(self.output))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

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
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: Annotated[bool, Meta()] = True
    reasoning: Annotated[bool | None, Meta()] = None
    reasoning_effort: Annotated[str | None, Meta(pattern=r"^[A-Za-z]{1,32}\Z")] = None
    reasoning_budget: Annotated[int | None, Meta(ge=0)] = None
    continue_last: Annotated[bool, Meta()] = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    conversation: tuple[Message, ...] = field(init=False, repr=False, compare=False)
    functions: tuple[Tool, ...] = field(init=False, repr=False, compare=False)  # the tools, checked
    callable_tools: tuple[Tool, ...] = field(init=False, repr=False, compare=False)
    _size: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("conversation", in_order_of_calls(read_messages(self.messages)))
        self._set("functions", read_tools(self.tools))
        self._set("tool_choice", read_tool_choice(self.tool_choice, self.functions))
        self._set("callable_tools", read_callable(self.allowed_tools, self.functions, self.tool_choice))
        given = {} if self.template_options is None else self.template_options
        options = json_object(given, "template_options", MAX_OPTIONS_SIZE)
        self._set("template_options", options)
        taken = sorted(options.keys() & _OWN_VARIABLES)
        refuse("template_options", bool(taken) and f"cannot set {', '.join(taken)}")
        refuse("continue_last", self.continue_last and self._not_continuable())
        size = sum(m.size for m in self.conversation) + sum(tool.size for tool in self.functions)
        self._set("_size", size + (len(str(options)) if options else 0))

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
        request._set("prompt", prompt)
        request._check_prompt()
        return request

    def _check_prompt(self) -> None:
        prompt: object = self.prompt
        if isinstance(prompt, str):
            refuse("prompt", not_text(prompt))
        else:  # Without a copy of each id, since there can be millions.
            ids = tuple(prompt) if isinstance(prompt, Collection) else (None,)
            are_ids = all(issubclass(kind, Integral) for kind in set(map(type, ids)))
            if isinstance(prompt, bytes | Mapping) or not are_ids:
                raise refusal("prompt", "must be a string or a list of token ids")
            self._set("prompt", ids)
        self._set("checkpoints", offsets(self.checkpoints, len(self.prompt), "checkpoints"))


Inputs = str | Iterable[str | Sequence[int]]


@dataclass(frozen=True)
class EmbeddingRequest(CompletionRequest):
    """One input of `Engine.embed`. Of a completion's fields it uses only `prompt`."""


def embedding_requests(inputs: Inputs) -> list[EmbeddingRequest]:
    requests: list[EmbeddingRequest] = []
    for index, given in enumerate([inputs] if isinstance(inputs, str) else inputs):
        try:
            requests.append(requests[0].with_prompt(given) if requests else EmbeddingRequest(given))
        except InvalidRequest as error:
            place = f"input[{index}]"
            raise InvalidRequest(str(error).replace("prompt", place, 1), place) from None
    return requests
