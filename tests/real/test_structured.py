"""Grammars and reasoning budgets, enforced on the worker thread."""

import json
import random
import re

import jsonschema
import pytest

import killcord
from killcord import ChatRequest, JsonObject, JsonSchema, OneOf, Regex
from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import TOOL_TEMPLATE
from support.engines import HI, collect, user

LEAVES = [
    {"type": "string", "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 120},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "boolean"},
    {"type": ["integer", "null"], "maximum": 9, "minimum": 0},
    {"enum": ["red", "grün", 3, None, 'a "quote"']},
    {"const": {"fixed": [1, "é"]}},
]


def random_schema(chance, depth=0):
    kind = "object" if depth == 0 else chance.choice(["leaf"] * 3 * depth + ["object", "array", "anyOf"])
    if kind == "leaf" or depth > 2:
        return chance.choice(LEAVES)
    if kind == "array":
        return {"type": "array", "items": random_schema(chance, depth + 1), "minItems": 1, "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": [random_schema(chance, depth + 1) for _ in range(2)]}
    names = chance.sample(["name", "size", "when", "the_answer", "clé", "two words"], chance.randint(1, 3))
    properties = {name: random_schema(chance, depth + 1) for name in names}
    required = names[: chance.randint(1, len(names))]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


async def test_a_hundred_sampled_replies_fit_their_varied_schemas(smollm):
    schemas = [random_schema(random.Random(seed)) for seed in range(110)]
    requests = [
        ChatRequest(
            user("Describe a boat."), output=JsonSchema(schema), seed=seed, temperature=1, max_tokens=200
        )
        for seed, schema in enumerate(schemas)
    ]
    async with killcord.open_engine(smollm) as engine:
        results = await collect(engine.group(requests))
    finished = [
        pair for pair in zip(schemas, results, strict=True) if pair[1].choices[0].finished.reason == "stop"
    ]
    assert len(finished) >= 100
    for schema, result in finished:
        jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())


async def test_the_other_kinds_of_output(smollm):
    async with killcord.open_engine(smollm, kv_tokens=2048) as engine:

        async def answer(output, question="Is the sea wet?"):
            return (await collect(engine.chat(user(question), output=output, seed=1, max_tokens=200))).text

        assert re.fullmatch(r"\d{3}-[a-c]+é", await answer(Regex(r"[0-9]{3}-[a-c]{1,4}é")))
        assert await answer(OneOf(["no (a.b)", "yes\n"])) in ("no (a.b)", "yes\n")
        assert isinstance(json.loads(await answer(JsonObject(), 'Repeat: {"wet": true}')), dict)
        assert (await collect(engine.complete("1 + 1 =", output=OneOf([" 7"])))).text == " 7"


KEYS = [f"a_rather_long_key_number_{index}" for index in range(12)]
FORM = JsonSchema(
    {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in KEYS},
        "required": KEYS,
        "additionalProperties": False,
    }
)


@pytest.mark.parametrize("memory", ["attention", "recurrent"])
async def test_forced_tokens_go_in_as_one_chunk(memory):
    backend = ScriptedBackend(memory=memory)
    async with killcord.open_engine(backend) as engine:
        result = await collect(engine.chat(HI, output=FORM))
        assert list(json.loads(result.text)) == KEYS
        assert result.usage.completion_tokens > 400 > 20 > len(backend.steps)

        cut = await collect(engine.chat(HI, output=FORM, max_tokens=10))
        assert (cut.text, cut.choices[0].finished.reason) == (result.text[:10], "length")
        with_logprobs = (await collect(engine.chat(HI, output=FORM, logprobs=0))).choices[0]
        assert b"".join(logprob.piece for logprob in with_logprobs.logprobs).decode() == with_logprobs.text


async def test_forced_chunks_fit_a_small_pool_and_a_full_batch():
    async with killcord.open_engine(ScriptedBackend(), kv_tokens=1500, slots=40) as engine:
        results = await collect(
            engine.group(ChatRequest(user(str(index)), output=FORM) for index in range(40))
        )
    assert all(list(json.loads(result.text)) == KEYS for result in results)


async def test_the_grammar_applies_once_the_reasoning_ends():
    backend = ScriptedBackend("<think>\nNot {json} at all.\n</think>\n\nmaybe", chat_template=TOOL_TEMPLATE)
    async with killcord.open_engine(backend) as engine:
        result = await collect(engine.chat(HI, output=OneOf(["yes", "no"])))
    assert (result.reasoning, result.text in ("yes", "no")) == ("Not {json} at all.", True)


@pytest.mark.parametrize("output", [None, OneOf(["yes"])])
async def test_a_budget_ends_the_reasoning_at_a_whole_character(output):
    backend = ScriptedBackend("<think>\n" + "é🦙" * 500, chat_template=TOOL_TEMPLATE)
    async with killcord.open_engine(backend) as engine:
        result = await collect(engine.chat(HI, reasoning_budget=21, output=output, max_tokens=100))
    assert result.reasoning == ("é🦙" * 500)[: len(result.reasoning)]
    assert 10 <= len(result.reasoning.encode()) <= 21 + 4
    assert result.text == "yes" if output else result.text
