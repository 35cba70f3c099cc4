"""The OpenAI endpoints, through the official SDK."""

import logging
import re
from functools import partial

import pytest

import killcord
from killcord.testing import ScriptedBackend
from killcord_server.settings import Limits
from support.engines import HI, Gate, user
from support.serving import CHAT, events_of, serving


async def test_a_chat_is_the_same_streamed_and_not():
    async with (
        serving(ScriptedBackend(["Hé", "llo"], step_seconds=0.003)) as server,
        server.openai() as client,
    ):
        options = {"model": "gpt-5", "messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2}
        whole = await client.chat.completions.create(**options)
        async with client.chat.completions.stream(
            **options, stream_options={"include_usage": True}
        ) as stream:
            folded = await stream.get_final_completion()
    for reply in (whole, folded):
        assert (reply.model, reply.id[:9]) == ("scripted", "chatcmpl-")
        assert [(c.index, c.message.role, c.message.content, c.finish_reason) for c in reply.choices] == [
            (index, "assistant", "Héllo", "stop") for index in range(2)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
            21,
            6,
            27,
        )
        first = reply.choices[1].logprobs.content[0]
        assert (first.token, bytes(first.bytes), len(first.top_logprobs)) == ("Hé", "Hé".encode(), 2)


async def test_every_choice_is_opened_before_any_speaks():
    async with serving(ScriptedBackend("ab"), slots=1) as server:
        chunks = events_of((await server.chat(stream=True, n=3)).text)
    assert [(c["choices"][0]["index"], c["choices"][0]["delta"]["role"]) for c in chunks[:3]] == [
        (index, "assistant") for index in range(3)
    ]


@pytest.mark.parametrize("include_usage", [True, False])
async def test_usage_comes_last_and_only_when_asked_for(include_usage):
    async with serving(ScriptedBackend("ab")) as server:
        response = await server.chat(stream=True, stream_options={"include_usage": include_usage})
    *chunks, last, done = events_of(response.text)
    assert (response.headers["content-type"], done) == ("text/event-stream; charset=utf-8", "[DONE]")
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert {chunk.get("usage", "absent") for chunk in chunks} == {None if include_usage else "absent"}
    assert (last["choices"] == [], "usage" in last) == (include_usage, include_usage)


@pytest.mark.parametrize(
    ("prompt", "texts"), [("a", "AA"), ([97], "AA"), (["a", "b"], "AABB"), ([[97], [98]], "AABB")]
)
async def test_a_completion_takes_every_form_of_prompt(prompt, texts):
    async with serving(ScriptedBackend(str.upper)) as server, server.openai() as client:
        create = partial(client.completions.create, model="any", prompt=prompt, n=2)
        whole = await create()
        parts = [choice async for chunk in await create(stream=True) for choice in chunk.choices]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(texts))
    assert sorted((choice.index, choice.text) for choice in parts if choice.text) == list(enumerate(texts))
    assert sum(choice.finish_reason == "stop" for choice in parts) == len(texts)
    assert whole.usage.prompt_tokens == len(texts) // 2


async def test_completion_logprobs_have_the_legacy_shape():
    async with serving(ScriptedBackend(["né", "e"])) as server, server.openai() as client:
        logprobs = (await client.completions.create(model="any", prompt="a", logprobs=1)).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["né", "e"], [0, 2])
    assert logprobs.top_logprobs == [{"né": 0}, {"e": 0}]


@pytest.mark.parametrize(
    ("fields", "text", "cause"),
    [
        ({"max_completion_tokens": 2, "max_tokens": 4}, "ab", "max_tokens"),
        ({"max_tokens": -1, "seed": -1, "top_k": -1}, "abc", "end_of_turn"),
        ({"max_tokens": None, "stop": None, "n": None, "stream_options": None}, "abc", "end_of_turn"),
        (
            {"user": "u", "metadata": {"a": [1]}, "brand_new": 1, "model": "../../etc/passwd"},
            "abc",
            "end_of_turn",
        ),
        ({"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}, "abc", "end_of_turn"),
        ({"logit_bias": {"122": 100}, "max_tokens": 2}, "zz", "max_tokens"),
        ({"stop": "c"}, "ab", "stop_string"),
        ({"ignore_eos": True, "logit_bias": {"33": 50}, "max_tokens": 5}, "abc!!", "max_tokens"),
    ],
)
async def test_fields_reach_the_engine(fields, text, cause):
    async with serving(ScriptedBackend("abc")) as server:
        choice = (await server.chat(**fields)).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_cause"]) == (text, cause)


async def test_developer_messages_and_text_parts_reach_the_template():
    backend = ScriptedBackend("")
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    async with serving(backend) as server:
        await server.chat(messages=[{"role": "developer", "content": "Be brief."}, *user(parts)])
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\none\ntwo<" in backend.tokenizer.decode(
        backend.prompts[0]
    )


async def test_a_body_saved_with_a_byte_order_mark_is_read():
    body = '{\r\n"messages": [{"role": "user", "content": "é"}]}\r\n'.encode("utf-8-sig")
    async with serving(ScriptedBackend("ok")) as server:
        assert (await server.http.post(CHAT, content=body)).status_code == 200


async def test_a_stream_that_has_to_wait_is_kept_alive_with_empty_deltas():
    gate = Gate()
    backend = ScriptedBackend("ok", before_step=gate)
    async with serving(backend, Limits(keep_alive_seconds=0.02)) as server, server.openai() as client:
        deltas = []
        async for chunk in await client.chat.completions.create(model="any", messages=HI, stream=True):
            deltas.append(chunk.choices[0].delta.content or "")
            if len(deltas) == 3:
                gate.open()
    assert (deltas[:3], "".join(deltas)) == (["", "", ""], "ok")


async def test_models_health_and_status():
    async with serving(ScriptedBackend(step_seconds=0.005), ctx=4000) as server, server.openai() as client:
        assert [model.id async for model in client.models.list()] == ["scripted"]
        assert (await client.models.retrieve("some/name")).id == "scripted"
        assert (await server.http.get("/health")).json() == {"status": "ok"}
        async with await client.chat.completions.create(model="any", messages=HI, stream=True) as stream:
            chunk = await anext(stream)
            status = await server.status()
    (model,) = status["models"]
    assert (status["running"], status["waiting"], model["slots"], model["ctx"]) == (1, 0, 16, 4000)
    assert ["chatcmpl-" + request["id"] for request in status["requests"]] == [chunk.id]


async def test_each_request_has_one_log_line_without_its_text(caplog):
    caplog.set_level(logging.INFO, "killcord")
    async with serving(ScriptedBackend("secret")) as server:
        await server.chat(messages=user("secret"), stream=True)
        await server.chat(messages=[{"role": "secret\nforged line", "content": ""}])
    served, refused = (record.getMessage() for record in caplog.records if record.name.startswith("killcord"))
    fields = dict(pair.split("=") for pair in served.split())
    assert (fields["outcome"], fields["prompt_tokens"], fields["completion_tokens"]) == (
        "finished",
        "25",
        "7",
    )
    assert int(fields["queue_ms"]) <= int(fields["first_token_ms"]) <= int(fields["total_ms"])
    assert re.fullmatch("id=[0-9a-f]+ outcome=refused cause=invalid_request status=400", refused)
    assert "secret" not in caplog.text


async def test_text_endpoints_answer_while_every_slot_is_taken():
    async def post(path, **body):
        return (await server.http.post(path, json=body)).json()

    async with serving(ScriptedBackend(adds_bos=True, step_seconds=0.01), slots=1, queue=0) as server:
        async with server.engine.chat(HI):
            prompt = (await post("/apply-template", messages=user("é")))["prompt"]
            assert prompt == "<|im_start|>user\né<|im_end|>\n<|im_start|>assistant\n"
            tokens = (await post("/tokenize", content=prompt, add_special=True))["tokens"]
            assert len(tokens) == await server.engine.count_tokens(killcord.ChatRequest(user("é")))
            assert await post("/detokenize", tokens=tokens) == {"content": "<s>" + prompt}
            assert await post("/tokenize", content="<s>", parse_special=False) == {"tokens": list(b"<s>")}
            pieces = (await post("/tokenize", content="aé", with_pieces=True))["tokens"]
            assert pieces == [
                {"id": 97, "piece": "a"},
                {"id": 195, "piece": [195]},
                {"id": 169, "piece": [169]},
            ]
            assert len((await post("/tokenize", content="long " * 100_000))["tokens"]) == 500_000
            assert (await post("/detokenize", tokens=[10**6]))["error"]["param"] == "tokens"
