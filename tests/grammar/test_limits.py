"""A grammar is served or refused before the queue, and what it costs is its own."""

import enum
import errno
import json
import os
import re
import signal
import socket
from contextlib import contextmanager

import psutil
import pytest
import trio

import killcord
from killcord import EngineUnavailable, InvalidRequest, JsonSchema, OneOf, Regex, Tool, UseTool
from killcord.grammar import pool
from killcord.grammar.protocol import Allowance
from killcord.grammar.vocabulary import Vocabulary
from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import ScriptedTokenizer
from support.engines import HI, assert_free, collect, load, until
from support.processes import grammar_processes


def chain(length, link=lambda ref: ref, last=True, prefix="#/$defs/"):
    links = {f"d{at}": link({"$ref": f"{prefix}d{at + 1}"}) for at in reversed(range(length))}
    return {"$defs": {f"d{length}": last, **links}, "properties": {"a": {"$ref": f"{prefix}d0"}}}


def member(value):
    return {"properties": {"a": value}}


TOO_MUCH = {
    "a stack too deep": chain(2500, member),
    "escaped references": chain(1000, member, prefix="#/%24defs/"),
    "symbols": member({"const": [0] * 70_000}),
    "memory": member({"type": "string", "pattern": "(?i)" + r"\pL" * 60_000}),
}
SLOW = Regex("a?b?" * 50_000)


@contextmanager
def stopped(processes):
    """To the engine that is a grammar which takes for ever."""
    for process in processes:
        process.suspend()
    yield
    for process in processes:
        if process.is_running():
            process.resume()


@pytest.mark.parametrize("schema", TOO_MUCH.values(), ids=TOO_MUCH)
async def test_too_much_is_refused_if_strict_and_else_relaxed(schema):
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    names_only = "{{ messages[-1].content }}<tool_call>{{ tools[0].function.name if tools }}"
    backend = ScriptedBackend(call, chat_template=names_only)
    async with killcord.open_engine(backend) as engine:
        strict = {"tools": [Tool("f", "", schema, strict=True)]}
        for options, place in (
            ({"output": JsonSchema(schema)}, "output.schema"),
            (strict, "tools[0].parameters"),
        ):
            with pytest.raises(InvalidRequest, match="cannot be enforced") as refusal:
                await collect(engine.chat(HI, **options))
            assert refusal.value.field == place
        assert not backend.steps
        # With "auto" it is compiled, and relaxed, only once the call begins.
        for choice in ("auto", "required") if schema is TOO_MUCH["a stack too deep"] else ("required",):
            relaxed = await collect(engine.chat(HI, tools=[Tool("f", "", schema)], tool_choice=choice))
            assert [(call.name, call.arguments) for call in relaxed.tool_calls] == [("f", "{}")]


@pytest.mark.parametrize(
    "pattern",
    [SLOW.pattern, "(" * 50_000 + ")" * 50_000, "(?i)" + r"\pL" * 87_000],
    ids=["long", "deep", "wide"],
)
async def test_too_much_of_a_pattern_is_refused(pattern):
    async with killcord.open_engine(ScriptedBackend()) as engine:
        with pytest.raises(InvalidRequest, match=r"output\.pattern cannot be enforced"):
            await collect(engine.chat(HI, output=Regex(pattern)))


async def test_large_schemas_are_enforced():
    schemas = [
        chain(95, member),
        chain(90, member, {"$ref": "#/$defs/d0"}),
        member({"enum": list(range(20_000))}),
        {"properties": {f"p{at}": {"type": "string"} for at in range(1500)}},
        {
            "$defs": {f"d{at}": member({"$ref": f"#/$defs/d{at}"}) for at in range(400)},
            "properties": {f"p{at}": {"$ref": f"#/$defs/d{at}"} for at in range(400)},
        },
    ]
    async with killcord.open_engine(ScriptedBackend(["{", "]", "}"])) as engine:
        for schema in schemas:
            closing = {"logit_bias": {ord("}"): 60}}
            assert (await collect(engine.chat(HI, output=JsonSchema(schema), **closing))).text == "{}"


async def test_an_ordinary_grammar_passes_costly_ones_and_a_hang_up_ends_those():
    async def costly(number):
        await collect(engine.chat(HI, output=Regex(f"{number}{SLOW.pattern}")))

    async with killcord.open_engine(ScriptedBackend()) as engine:
        async with trio.open_nursery() as leavers:
            for number in range(8):
                leavers.start_soon(costly, number)
            await until(grammar_processes)
            assert (await collect(engine.chat(HI, output=OneOf(["yes"])))).text == "yes"
            leavers.cancel_scope.cancel()
        await until(lambda: len(grammar_processes()) == 1)  # the ordinary one's, kept for next time
    await until(lambda: not grammar_processes())


async def test_a_compiled_grammar_is_used_again_but_not_by_another_owner():
    request = killcord.ChatRequest(HI, output=OneOf(["yes"]))
    async with killcord.open_engine(ScriptedBackend()) as engine:
        await collect(engine.generate(request))
        (first,) = grammar_processes()
        await collect(engine.generate(request))
        assert grammar_processes() == [first]
        await collect(engine.generate(request, owner="another"))
        assert len(grammar_processes()) == 2


@pytest.mark.parametrize("drafts", [False, True])
async def test_a_grammar_that_is_slow_to_answer_holds_up_only_its_own_reply(drafts):
    text = "abcd" * 100
    backend = ScriptedBackend(text, step_seconds=0.001, drafts=drafts)
    async with killcord.open_engine(backend) as engine, engine.chat(HI, output=Regex("[a-d]+")) as guided:
        await guided.receive()
        for _ in range(3):
            with stopped(grammar_processes()):
                assert (await collect(engine.chat(HI, max_tokens=20))).text == text[:20]
                assert load(engine) == (1, 0)
            await guided.receive()
        assert (await guided.collect()).text == text


@pytest.mark.parametrize("memory", ["attention", "recurrent"])
async def test_a_reply_that_is_paused_while_its_grammar_is_at_work_goes_on_unchanged(memory):
    options = {"output": Regex("[a-z ]+"), "max_tokens": 200, "temperature": 0}
    backend = ScriptedBackend(step_seconds=0.001, memory=memory)
    async with killcord.open_engine(backend, kv_tokens=600) as engine:
        alone = await collect(engine.complete("b" * 200, namespace=None, **options))
        async with (
            engine.complete("a", max_tokens=550) as older,
            engine.complete("b" * 200, **options) as guided,
        ):
            await guided.receive()
            with stopped(grammar_processes()):
                await older.collect()
                assert engine.status().totals.pauses
            assert (await guided.collect()).text == alone.text


async def test_leaving_ends_a_process_that_is_at_work():
    backend = ScriptedBackend(step_seconds=0.001)
    async with killcord.open_engine(backend) as engine:
        async with engine.chat(HI, output=Regex("[a-z ]+"), n=3) as reply:
            await reply.receive()
            (process,) = grammar_processes()
            process.suspend()
            await collect(engine.chat(HI, max_tokens=5))
        await until(lambda: not process.is_running())
        await assert_free(engine, backend)


async def test_a_grammar_that_passes_its_allowance_in_a_reply_cuts_that_short(monkeypatch):
    async with killcord.open_engine(ScriptedBackend()) as engine:
        monkeypatch.setattr(pool, "_RUNNING", Allowance(0.001, 2**27))
        schema = {"properties": {f"p{at}": {"type": "null"} for at in range(2000)}, "type": "object"}
        cut = await collect(engine.chat(HI, output=JsonSchema(schema), logit_bias={ord('"'): 100}))
        monkeypatch.undo()
        assert (cut.choices[0].finished.cause, cut.choices[0].finished.reason) == ("grammar_limit", "length")
        assert (await collect(engine.chat(HI, output=OneOf(["yes"])))).text == "yes"


async def test_grammars_work_again_after_their_processes_were_killed():
    async with killcord.open_engine(ScriptedBackend()) as engine:
        for victim in (lambda child: child, psutil.Process.parent):
            assert (await collect(engine.chat(HI, output=OneOf(["yes"])))).text == "yes"
            killed = victim(*grammar_processes())
            killed.send_signal(signal.SIGKILL)
            await until(lambda: killed.status() == psutil.STATUS_ZOMBIE)  # noqa: B023
        assert (await collect(engine.chat(HI, output=OneOf(["no"])))).text == "no"


async def test_without_fork_grammars_run_on_threads(monkeypatch):
    monkeypatch.delattr(os, "fork")
    async with killcord.open_engine(ScriptedBackend()) as engine:
        assert re.fullmatch("[a-c]{9}!", (await collect(engine.chat(HI, output=Regex("[a-c]{9}!")))).text)
        assert not grammar_processes()


async def test_forced_text_keeps_to_the_time_of_a_step():
    backend = ScriptedBackend(token_seconds=0.0005)
    async with killcord.open_engine(backend, step_seconds=0.02) as engine:
        result = await collect(engine.complete("x", output=Regex("a{100}[bc]"), n=8))
    assert {choice.text[:-1] for choice in result.choices} == {"a" * 100}
    assert 8 < max(step.tokens for step in backend.steps) < 80


async def test_a_grammar_that_leaves_only_the_end_outranks_ignore_eos():
    async with killcord.open_engine(ScriptedBackend()) as engine:
        for output, text in ((Regex(""), ""), (OneOf([""]), ""), (JsonSchema({"const": 1}), json.dumps(1))):
            result = await collect(engine.chat(HI, output=output, ignore_eos=True))
            assert (result.text, result.choices[0].finished.cause) == (text, "end_of_turn")


def test_forced_text_stops_where_a_tokenizer_would_change_it():
    class SentencePiece(ScriptedTokenizer):
        def encode(self, text, after):
            return super().encode(text.replace("▁", " "), after)

    vocabulary = Vocabulary(SentencePiece(adds_bos=False), (), ())
    spelled = [
        bytes(vocabulary.spell(data)) for data in ("a▁b".encode(), "aé".encode()[:2], "éa".encode()[1:])
    ]
    assert spelled == [b"a", b"a", b""]


@pytest.mark.parametrize(("kind", "value"), [("integer", "12"), ("number", "1.5"), ("string", '"Rex"')])
async def test_a_value_ends_where_the_model_ends_it_for_a_key_that_it_may_not_add(kind, value):
    script = [*f'{{"a": {value[:-1]}', *(['",'] if kind == "string" else [value[-1], ","]), *' "b": 1}']
    schema = {"type": "object", "properties": {"a": {"type": kind}}, "required": ["a"]}
    async with killcord.open_engine(ScriptedBackend(script)) as engine:
        options = {
            "output": JsonSchema(schema),
            "logit_bias": {ord("7"): 50},
            "max_tokens": 30,
            "temperature": 0,
        }
        assert (await collect(engine.chat(HI, **options))).text == f'{{"a": {value}}}'


async def test_the_members_of_an_enum_serve_as_strings():
    Word = enum.StrEnum("Word", ["yes", "no"])
    async with killcord.open_engine(ScriptedBackend("no")) as engine:
        for output in (OneOf(list(Word)), Regex(Word.no)):
            assert (await collect(engine.chat(HI, output=output))).text == "no"
        called = await collect(engine.chat(HI, tools=[Tool(Word.yes)], tool_choice=UseTool(Word.yes)))
        assert [call.name for call in called.tool_calls] == ["yes"]


async def test_a_lack_of_descriptors_makes_the_engine_unavailable_for_that_request(monkeypatch):
    def none_left():
        raise OSError(errno.EMFILE, "Too many open files")

    async with killcord.open_engine(ScriptedBackend("no")) as engine:
        for pattern in ("no", "no?"):  # before the fork server has started, and after
            with monkeypatch.context() as patch:
                patch.setattr(socket, "socketpair", none_left)
                with pytest.raises(EngineUnavailable, match="Too many open files"):
                    await collect(engine.chat(HI, output=Regex(pattern)))
            assert (await collect(engine.chat(HI, output=Regex(pattern)))).text == "no"
