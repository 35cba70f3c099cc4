"""Namespaces, hints, eviction and the explanation of a miss."""

import logging
from dataclasses import replace

import pytest

import killcord
from killcord import CacheReport
from killcord.backend.llama.loader import LlamaLoader
from killcord.testing import ScriptedBackend
from support.engines import collect, user
from support.reuse import length_of, probing, prose, turns
from support.serving import COMPLETIONS, serving

SYSTEM = prose("system", 600)
every_kind = pytest.mark.parametrize("kind", ["attention", "window", "recurrent"])


class PoolOnly(ScriptedBackend):
    def load(self, settings, report):
        self.info = replace(super().load(settings, report).info, can_export=False)
        return self


@every_kind
async def test_nothing_is_shared_across_namespaces(kind):
    chat = turns(SYSTEM, "Hi")
    async with probing(ScriptedBackend(memory=kind)) as probe:
        requests = [
            killcord.ChatRequest(chat, max_tokens=2, namespace=name) for name in ("", "a", "b", None, None)
        ]
        for result in await collect(probe.engine.group(requests)):
            assert (result.usage.cached_tokens, result.cache.match) == (0, "cold")
        assert (await probe.ask(chat, namespace="a")).usage.cached_tokens > 600


async def test_the_server_reports_cached_tokens_by_salt():
    async with serving(ScriptedBackend()) as server, server.openai() as client:

        async def cached(**fields):
            options = {"model": "any", "messages": turns(SYSTEM, "Hi"), "max_tokens": 2, "extra_body": fields}
            async with client.chat.completions.stream(
                **options, stream_options={"include_usage": True}
            ) as stream:
                usage = [event.chunk.usage async for event in stream if event.type == "chunk"][-1]
            return usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1

        fields = [{}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_prompt": False}]
        assert [await cached(**extra) for extra in fields] == [False, True, False, True, False]
        refusal = await server.http.post(COMPLETIONS, json={"prompt": "a", "cache_salt": "x" * 2000})
        assert refusal.json()["error"]["param"] == "cache_salt"


@every_kind
async def test_a_miss_is_explained(kind, caplog):
    caplog.set_level(logging.INFO, "killcord")
    first = turns(SYSTEM, "What time is it?")
    async with probing(PoolOnly(memory=kind), kv_tokens=1000) as probe:
        result = await probe.ask(first)
        assert result.cache == CacheReport("cold", 0, 0)
        assert (await probe.ask(first)).cache.match == "whole"
        assert (
            await probe.ask(turns(SYSTEM, "What time is it?", result.text, "Why?"))
        ).cache.match == "extended"

        where = length_of(first[:1]) + 1 + len("user\nWhat ")
        assert (await probe.ask(turns(SYSTEM, "What day is it?"))).cache == CacheReport("diverged", where, 1)
        assert f"cache=diverged at_token={where} at_message=1" in caplog.messages[-1]

        await probe.ask(user(prose("other", 950)))
        assert (await probe.ask(first)).cache.match == "evicted"
        assert "cache=evicted" in caplog.messages[-1]
        assert probe.totals.full_recomputations == (kind != "attention")  # which keeps a stub


@pytest.mark.parametrize("form", ["message", "part", "completion", "token ids"])
async def test_a_hint_makes_a_checkpoint_for_the_very_next_request(form):
    document = "é" + prose("document", 500)
    size = len(document.encode())

    def request(question):
        hinted = {"type": "text", "text": document, "cache_control": {"type": "ephemeral"}}
        return {
            "message": killcord.ChatRequest(
                [killcord.Message("user", document + question, checkpoints=(501,))]
            ),
            "part": killcord.ChatRequest(user([hinted, {"type": "text", "text": question}])),
            "completion": killcord.CompletionRequest(document + question, checkpoints=[501]),
            "token ids": killcord.CompletionRequest(list((document + question).encode()), checkpoints=[size]),
        }[form]

    async with killcord.open_engine(ScriptedBackend("", memory="recurrent")) as engine:
        await collect(engine.generate(request("A" * 100)))
        usage = (await collect(engine.generate(request("B" * 100)))).usage
    assert usage.cached_tokens == size + (1 + len("user\n") if form in ("message", "part") else 0)


async def test_boundaries_are_found_in_a_template_without_markers():
    template = (
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content | trim }}\n\n{% endfor %}### assistant:"
    )
    async with probing(ScriptedBackend(memory="recurrent", chat_template=template)) as probe:
        await probe.ask(turns(SYSTEM + "  ", "One question"))
        assert (await probe.ask(turns(SYSTEM, "Two"))).usage.cached_tokens == len(
            f"### system:\n{SYSTEM}\n\n### user:\n"
        )


@every_kind
async def test_eviction_takes_the_stale_before_the_recent_and_the_cheap_before_the_costly(kind):
    async with probing(PoolOnly(memory=kind, sequence_ids=5), slots=1) as probe:

        async def is_cached(name, length):
            return (await probe.ask(user(prose(name, length)))).usage.cached_tokens >= length

        for name, length in [
            ("costly", 5000),
            ("stale", 100),
            ("recent", 100),
            ("filler", 100),
            ("pushes", 100),
        ]:
            assert not await is_cached(name, length)
        assert [await is_cached("costly", 5000), await is_cached("stale", 100)] == [True, False]


async def test_a_full_pool_loses_the_tail_of_an_entry_before_its_start():
    async with probing(PoolOnly(), kv_tokens=2000) as probe:
        await probe.ask(user(prose("first", 1500)))
        await probe.ask(user(prose("second", 700)))
        assert 900 < (await probe.ask(user(prose("first", 1500)))).usage.cached_tokens < 1300


async def test_what_a_running_request_has_generated_is_shared_too():
    async with (
        killcord.open_engine(ScriptedBackend(step_seconds=0.001)) as engine,
        engine.complete("go") as reply,
    ):
        text = ""
        while len(text) < 100:
            text += (await anext(reply)).text
        assert (await collect(engine.complete("go" + text[:80], max_tokens=1))).usage.cached_tokens == 81


@every_kind
async def test_a_paused_request_goes_on_with_its_seeded_random_numbers(kind):
    noisy = {"seed": 3, "temperature": 30, "top_k": 2, "top_p": 1, "min_p": 0, "max_tokens": 600}
    requests = [killcord.CompletionRequest(prose(index, 100), **noisy) for index in range(3)]
    async with killcord.open_engine(ScriptedBackend("x" * 600, memory=kind), kv_tokens=1000) as engine:
        together = await collect(engine.group(requests))
        assert engine.status().totals.pauses > 0
        alone = [await collect(engine.generate(request)) for request in requests]
    assert [result.text for result in together] == [result.text for result in alone]
    assert 50 < alone[2].text.count("x") < 590


async def test_a_branch_deep_inside_a_reply_gets_a_checkpoint():
    async with killcord.open_engine(ScriptedBackend(memory="recurrent")) as engine:
        text = (await collect(engine.complete("Go on: ", max_tokens=700))).text
        prompts = [f"Go on: {text[:600]}{ending * 20}" for ending in "AB"]
        cached = [
            (await collect(engine.complete(prompt, max_tokens=1))).usage.cached_tokens for prompt in prompts
        ]
    assert cached == [3, 607]


async def test_a_long_document_has_checkpoints_inside_it():
    document = prose("document", 5000)
    async with probing(ScriptedBackend(memory="recurrent")) as probe:
        await probe.ask(user(document + "A" * 100))
        assert (await probe.ask(user(document + "B" * 100))).usage.cached_tokens > 5000 - 4 * 256


async def test_a_request_that_opts_out_leaves_nothing_behind():
    async with probing(ScriptedBackend()) as probe:
        await probe.ask(user(SYSTEM), namespace=None)
        assert probe.engine.status().cache.cached_tokens == 0


async def test_tools_that_move_with_the_last_user_message_do_not_cost_the_system_prompt():
    template = (
        "{% for m in messages %}{% if loop.last %}<s>" + "tool " * 100 + "<|im_end|>{% endif %}"
        "<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    )
    async with probing(ScriptedBackend(memory="recurrent", chat_template=template)) as probe:
        await probe.ask(turns(SYSTEM, "One"))
        assert (await probe.ask(turns(SYSTEM, "One", "Yes", "Two"))).usage.cached_tokens >= len(SYSTEM)


async def test_a_hybrid_model_keeps_many_conversations(tiny_model):
    async with probing(LlamaLoader(tiny_model("tiny-qwen35")), kv_tokens=32768) as probe:
        for expected in (False, True):
            for chat in range(40):
                assert (
                    (await probe.ask(user(prose(chat, 100)), max_tokens=1)).usage.cached_tokens > 100
                ) == expected
