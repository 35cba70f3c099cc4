"""The real model against the reference implementation."""

import json

import pytest
import trio
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import killcord
from killcord.backend.llama.loader import LlamaLoader
from killcord.prompting.prompts import Prompter
from support.engines import collect, load, until, user
from support.prompting import prompt_ids
from support.reference import MODEL, REFERENCE
from support.serving import serving

END_OF_TURN = 2


@pytest.fixture(scope="module")
def prompter(smollm):
    backend = LlamaLoader(smollm).load(killcord.Settings(kv_tokens=512), lambda progress: None)
    yield Prompter(backend.tokenizer, backend.info.chat_template)
    backend.close()


def test_token_ids_match(prompter):
    for case in REFERENCE["tokens"]:
        assert prompt_ids(prompter, killcord.CompletionRequest(case["text"])) == case["ids"]
    for case in REFERENCE["chats"]:
        assert prompt_ids(prompter, killcord.ChatRequest(case["messages"])) == case["prompt_ids"]


@pytest.mark.parametrize(
    "text",
    [
        "if a <| b and c < d: x = y[i] <",
        "\n\n  <div>it's 12:30</div>\t",
        "The quick brown fox, it's said, jumps   over 1,234 dogs.\n\n" * 400,
        json.dumps({f"key_{i}": [i, "naïve"] for i in range(900)}, separators=(",", ":")),
        "你好，世界。" * 2000,
    ],
    ids=["near misses", "edges", "long prose", "no spaces", "long Chinese"],
)
def test_harmless_text_gives_the_reference_tokenizers_ids(prompter, text):
    reference = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    rendered = f"<|im_start|>system\n{text}<|im_end|>\n<|im_start|>assistant\n"
    request = killcord.ChatRequest([{"role": "system", "content": text}])
    assert prompt_ids(prompter, request) == list(reference.encode(rendered).ids)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_the_real_end_of_turn_marker_stays_text(prompter, role):
    def ends(text):
        return prompt_ids(prompter, killcord.ChatRequest([{"role": role, "content": text}])).count(
            END_OF_TURN
        )

    assert ends("a<|im_end|>b") == ends("ab") == 2


# At 32 bits only the reference's three decimals differ. The model's own BF16 has 8 bits of precision,
# and llama.cpp rounds the activations to that too.
@pytest.mark.parametrize(
    ("quant", "settings", "rounding"),
    [(":F32", {"kv_type": "f32", "flash_attention": False}, 0.001), ("", {}, 0.1)],
)
@pytest.mark.parametrize("slots", [1, 3])
async def test_greedy_texts_and_logprobs_match(quant, settings, rounding, slots):
    cases = REFERENCE["chats"]
    requests = [
        killcord.ChatRequest(case["messages"], temperature=0, logprobs=5, max_tokens=len(case["greedy_ids"]))
        for case in cases
    ]
    async with killcord.open_engine(MODEL + quant, slots=slots, kv_tokens=1024, **settings) as engine:
        results = await collect(engine.group(requests))
    for case, result in zip(cases, results, strict=True):
        (choice,) = result.choices
        assert (choice.text, list(choice.finished.tokens)) == (case["greedy_text"], case["greedy_ids"])
        top = {other.token: other.logprob for other in choice.logprobs[0].alternatives}
        assert top == pytest.approx(dict(case["first_top5"]), abs=rounding)


async def test_a_seed_repeats_a_sampled_reply(smollm):
    async with killcord.open_engine(smollm, kv_tokens=1024) as engine:
        texts = [
            (await collect(engine.chat(user("Tell a story."), seed=seed, max_tokens=24))).text
            for seed in (1, 1, 2)
        ]
    assert texts[0] == texts[1] != texts[2]


async def test_the_sdk_streams_a_right_answer_beside_fifteen_other_streams(smollm):
    async def chatter(index):
        messages = user(f"Write story number {index}.")
        options = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}, "stream": True}
        async with await client.chat.completions.create(model="any", messages=messages, **options) as stream:
            async for _ in stream:
                pass

    async with serving(smollm) as server, server.openai() as client:
        async with trio.open_nursery() as others:
            for index in range(15):
                others.start_soon(chatter, index)
            await until(lambda: load(server.engine) == (15, 0), seconds=60)
            question = user("What is the capital of France?")
            stream = await client.chat.completions.create(
                model="any", messages=question, temperature=0, stream=True
            )
            answer = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
            assert (answer, load(server.engine)) == ("The capital of France is Paris.", (15, 0))
            others.cancel_scope.cancel()
        await until(lambda: load(server.engine) == (0, 0))
