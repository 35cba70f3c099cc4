"""/v1/embeddings and `engine.embed`."""

import json
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import killcord
from killcord.testing import ScriptedBackend
from support.clients import WAYS_TO_LEAVE, Leaver
from support.engines import Gate, load, until
from support.serving import serving

REFERENCE = json.loads((Path(__file__).parents[1] / "models" / "minilm_reference.json").read_bytes())
MINILM = REFERENCE["embedding_model"]
PATH = "/v1/embeddings"


async def test_minilm_matches_the_reference_in_both_encodings_alone_and_among_others():
    texts = [case["text"] for case in REFERENCE["embeddings"]]
    async with serving(MINILM) as server, server.openai() as client:
        crowd = [f"Filler number {index}. " * (index % 30 + 1) for index in range(40)]
        replies = [
            await client.embeddings.create(model="any", input=texts),  # base64, which the SDK decodes
            await client.embeddings.create(model="any", input=texts + crowd, encoding_format="float"),
        ]
    for reply in replies:
        assert [item.index for item in reply.data] == list(range(len(reply.data)))
        vectors = np.array([item.embedding for item in reply.data[:3]])
        assert vectors[:, :8] == pytest.approx(
            np.array([c["first8"] for c in REFERENCE["embeddings"]]), abs=0.0005
        )
        assert vectors @ vectors[0] == pytest.approx(
            [c["cosine_to_first"] for c in REFERENCE["embeddings"]], abs=0.0005
        )
    assert (replies[0].model, replies[0].usage.prompt_tokens, len(replies[0].data[0].embedding)) == (
        MINILM,
        30,
        384,
    )


async def test_text_is_embedded_as_the_reference_tokenizers_ids_are():
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    texts = [
        "Crème BRÛLÉE, naïve!",
        "안녕하세요 세계",
        "नमस्ते दुनिया 1️⃣",
        "你好，世界 🦙",
        "a\x0cb\x00c",
        "x▁y z",
        "  \n",
    ]
    texts += ["see " + "ab" * 60 + ".txt and " + "a-" * 60]
    async with killcord.open_engine(MINILM) as engine:
        ids = [list(tokenizer.compile().encode(text).ids) for text in texts]
        assert [await engine.tokenize(text) for text in texts] == [one[1:-1] for one in ids]
        assert (await engine.embed(texts)).vectors == pytest.approx(
            (await engine.embed(ids)).vectors, abs=1e-3
        )


async def test_token_ids_are_embedded_only_if_they_are_this_models():
    async with serving(MINILM) as server, server.openai() as client:

        async def vector(given, **extra):
            return (
                (await client.embeddings.create(model="any", input=given, extra_body=extra)).data[0].embedding
            )

        cat_to_openai = [4719]
        for foreign in (cat_to_openai, [cat_to_openai], ["cat", [101, *cat_to_openai]]):
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                await vector(foreign)
        ids = (await server.http.post("/tokenize", json={"content": "cat", "add_special": True})).json()[
            "tokens"
        ]
        assert ids == [101, 4937, 102]
        assert await vector([ids]) == pytest.approx(await vector("cat"), abs=1e-6)
        assert len(await vector([4937], model_token_ids=True)) == 384


@pytest.mark.parametrize("slots", [1, 7, 255])
async def test_the_longest_input_is_embedded_and_one_token_more_is_refused(slots):
    async with killcord.open_engine(MINILM, slots=slots) as engine:
        assert (await engine.embed(["a " * 254] * 3)).prompt_tokens == 3 * 256
        with pytest.raises(killcord.PromptTooLong, match=r"input\[1\] has 257 tokens.* 256"):
            await engine.embed(["a", "a " * 255])


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": ["a", {"image": "x"}]}, "input[1]"),
        ({"input": [[1], [99999]], "model_token_ids": True}, "input[1]"),
        ({"input": "x" * 513}, "input[0]"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a", "dimensions": 4}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_cannot_be_embedded_faithfully_is_refused(body, field):
    backend = ScriptedBackend(dimensions=8)
    async with serving(backend) as server:
        response = await server.http.post(PATH, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert not backend.steps


async def test_each_kind_of_model_refuses_the_others_work():
    async with serving(ScriptedBackend(), others={"embedder": ScriptedBackend(dimensions=8)}) as server:
        assert (
            "generates text" in (await server.http.post(PATH, json={"model": "scripted", "input": "a"})).text
        )
        assert "embedding model" in (await server.chat(model="embedder")).text
        assert (await server.http.post(PATH, json={"model": "embedder", "input": "a"})).status_code == 200


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
async def test_a_hang_up_ends_running_and_queued_inputs(way):
    gate = Gate(after=2)
    backend = ScriptedBackend(dimensions=8, before_step=gate)
    async with serving(backend, slots=2) as server:
        running = await Leaver.send(server.port, way, PATH, {"input": ["x" * 100] * 300})
        await gate.reached()
        queued = await Leaver.send(server.port, way, PATH, {"input": ["y"] * 5})
        await until(lambda: server.engine.status().totals.started == 305)
        for client in (queued, running):
            await client.leave()
        await until(lambda: load(server.engine)[1] == 0)
        gate.open()
        await until(lambda: load(server.engine) == (0, 0))
        assert len(backend.steps) == 3
        for client in (queued, running):
            await client.close()
