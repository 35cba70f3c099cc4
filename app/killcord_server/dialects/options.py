"""The fields that every endpoint takes, in any of the spellings of OpenAI, llama-server and vLLM."""

from dataclasses import fields
from typing import ClassVar, Literal, Self

import msgspec

from killcord import ChatRequest, Output, Request
from killcord_server.dialects.base import JSON, ClientNames, Unsupported, read_as, read_fields, refusal
from killcord_server.dialects.outputs import OutputFields

# Fields of llama-server and vLLM that would change the output, with the values that would not.
_NOWHERE_SUPPORTED: Unsupported = {
    "grammar": [""],
    "guided_grammar": [],
    "bad_words": [[]],
    "allowed_token_ids": [],
    "include_stop_str_in_output": [False],
    "n_probs": [0],
    "typical_p": [1],
    "mirostat": [0],
    "dynatemp_range": [0],
    "dry_multiplier": [0],
    "xtc_probability": [0],
    "top_n_sigma": [-1, 0],
    "repeat_last_n": [64],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "lora": [[]],
}
# Clients of llama-server and vLLM write -1 for "none".
_MINUS_ONE = {"max_tokens": None, "seed": None, "top_k": 0, "reasoning_budget": None}


class Options:
    """The arguments of a library request, each with the client's name for it."""

    def __init__(self) -> None:
        self.values: JSON = {}
        self.names = ClientNames()

    def set(self, option: str, value: object, name: str) -> None:
        if value is not None:
            self.values[option] = (
                _MINUS_ONE.get(option, value) if isinstance(value, int) and value == -1 else value
            )
            self.names[option] = name

    def set_output(self, output: Output | None, name: str) -> None:
        if output is None:
            return
        if "output" in self.values:
            raise refusal(name, f"cannot be combined with {self.names['output']}")
        self.set("output", output, name)
        self.names.update({f"output.{part}": name for part in ("schema", "pattern", "choices")})

    def set_effort(self, effort: str | None, name: str) -> None:
        """OpenAI's one field is both the switch and the dial."""
        if effort is not None:
            self.set("reasoning", effort != "none", name)
            self.set("reasoning_effort", None if effort == "none" else effort, name)

    def chat(self) -> ChatRequest:
        with self.names.in_refusals():
            return ChatRequest(**self.values)


class _PredictedText(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_PredictedText]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class CommonBody(OutputFields, kw_only=True):
    model: str | None = None
    stream: bool = False
    logit_bias: dict[int, float] | None = None  # whose keys JSON has as strings
    cache_prompt: bool = True
    prediction: _Prediction | None = None

    # The library's options, each with the fields that can set it, the one that wins first.
    spellings: ClassVar[dict[str, tuple[str, ...]]] = {
        option.name: (option.name,) for option in fields(Request)
    } | {
        "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
        "namespace": ("cache_salt",),
        "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
        **dict.fromkeys(("n", "logprobs", "output", "prediction"), ()),  # which have forms of their own
    }

    @classmethod
    def read(cls, data: bytes, unsupported: Unsupported) -> tuple[Self, Options]:
        given = read_fields(data, _NOWHERE_SUPPORTED | unsupported)
        body = read_as(given, cls, "")
        return body, body._options(given)

    def _options(self, given: JSON) -> Options:
        """The library checks their values."""
        options = Options()
        for option, names in self.spellings.items():
            for name in reversed(names):
                options.set(option, getattr(self, name, given.get(name)), name)
        options.set("prediction", self.prediction and self.prediction.text, "prediction")
        if not self.cache_prompt:
            options.values["namespace"] = None
        for name, output in self.outputs():
            options.set_output(output, name)
        return options


class ChatBody(CommonBody, kw_only=True):
    chat_template_kwargs: JSON = msgspec.field(default_factory=dict)

    spellings: ClassVar[dict[str, tuple[str, ...]]] = CommonBody.spellings | {
        "reasoning_budget": ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
    }

    def _options(self, given: JSON) -> Options:
        options = super()._options(given)
        others = dict(self.chat_template_kwargs)
        # These two are more than variables: the engine has to know whether a reply opens with reasoning.
        options.set_effort(others.pop("reasoning_effort", None), "chat_template_kwargs.reasoning_effort")
        options.set("reasoning", others.pop("enable_thinking", None), "chat_template_kwargs.enable_thinking")
        options.set("template_options", others, "chat_template_kwargs")
        return options
