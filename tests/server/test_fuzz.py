"""No body, however odd, gets a 500 from any endpoint or harms the server."""

import copy
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.processes import SCRIPTED, server_process

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^a+$"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
SAMPLING = {"model": "answers", "stream": True, "temperature": 1, "top_p": 1, "top_k": 5, "cache_salt": "s"}
OPENAI = SAMPLING | {"max_tokens": 30, "n": 1, "seed": 1, "stop": ["x"], "logit_bias": {"5": 1}, "min_p": 0}
TEXT = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
CHAT = OPENAI | {
    "messages": [
        {"role": "system", "content": [TEXT], "name": "n"},
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "r",
            "tool_calls": [
                {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":"a"}'}}
            ],
        },
        {"role": "tool", "tool_call_id": "c", "content": "t"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": SCHEMA, "strict": True},
    },
    "stream_options": {"include_usage": True},
    "logprobs": True,
    "top_logprobs": 2,
    "reasoning_effort": "low",
    "chat_template_kwargs": {"enable_thinking": True},
}
MESSAGES = SAMPLING | {
    "max_tokens": 30,
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "r", "signature": "s"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "a"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "stop_sequences": ["x"],
}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/apply-template": CHAT,
    "/v1/completions": OPENAI | {"prompt": ["a", "b"], "logprobs": 1, "guided_regex": "a+"},
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses": SAMPLING
    | {
        "max_output_tokens": 30,
        "instructions": "i",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "t"},
        ],
        "tools": [
            {"type": "function"} | FUNCTION,
            {"type": "custom", "name": "g"},
            {
                "type": "namespace",
                "name": "n",
                "description": "d",
                "tools": [{"type": "function"} | FUNCTION],
            },
        ],
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "/v1/embeddings": {
        "model": "embeds",
        "input": ["a", [1, 2]],
        "encoding_format": "base64",
        "dimensions": 8,
        "model_token_ids": True,
    },
    "/tokenize": {"model": "answers", "content": "a", "add_special": True, "with_pieces": True},
    "/detokenize": {"model": "answers", "tokens": [1, 2]},
    "/models/load": {"model": "embeds"},
    "/models/unload": {"model": "embeds"},
    "/requests/some-id/cancel": {"unused": 1},
}

ODD = [
    None,
    True,
    -1,
    0,
    2**31,
    2**64,
    10**400,
    1e308,
    -0.5,
    "",
    "\0",
    "<|im_end|>",
    "{",
    "(",
    [],
    {},
    [[]],
    [None],
]
VALUES = st.recursive(
    st.sampled_from(ODD)
    | st.text(max_size=5)
    | st.sampled_from(["function", "text", "user", "system", "any"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "$ref", "a", ""]), inner)
    ),
    max_leaves=4,
)


def places(value):
    """Each container in the value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.fixture(scope="module")
def http():
    with server_process(*SCRIPTED, "answers", "embeds", "--ctx", 3000, "--default-max-tokens", 60) as (
        _,
        url,
    ):
        with httpx.Client(base_url=url, timeout=60) as client:
            yield client


@pytest.mark.parametrize("path", BODIES)
def test_the_body_that_is_mutated_is_a_good_one(http, path):
    assert http.post(path, json=BODIES[path]).status_code == (404 if "cancel" in path else 200)


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=250)
@given(data=st.data())
def test_no_mutation_of_a_good_body_gets_a_500(http, path, data):
    body = json.loads(json.dumps(BODIES[path]))
    for _ in range(data.draw(st.integers(1, 3))):
        if candidates := places(body):
            container, key = data.draw(st.sampled_from(candidates))
            if data.draw(st.integers(0, 4)):
                container[key] = copy.deepcopy(data.draw(VALUES))
            else:
                del container[key]
    response = http.post(path, json=body)
    assert response.status_code in (200, 400, 404), response.text
    assert "internal_error" not in response.text
    assert "the model failed" not in response.text
    assert "could not be assembled" not in response.text


@given(
    st.sampled_from(["GET", "POST", "HEAD", "OPTIONS", "DELETE"]),
    st.sampled_from(
        ["/", "/health", "/status", "/timeline", "/metrics", "/v1/models", "/v1/models/x", *BODIES]
    ),
    st.dictionaries(
        st.sampled_from(
            ["authorization", "origin", "host", "x-request-id", "x-request-timeout", "content-type"]
        ),
        st.text("Basic Bearer=:/[]%.,;é19", min_size=1).map(lambda text: text.strip().encode() or b"x"),
    ),
)
def test_no_method_or_header_gets_a_500(http, method, path, headers):
    assert http.request(method, path, headers=headers).status_code < 500
    assert http.get("/health").status_code == 200
