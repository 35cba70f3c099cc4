"""Tokens become text: whole characters and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import killcord
from killcord.decoding.stops import StopStrings
from killcord.testing import ScriptedBackend
from support.engines import HI
from support.serving import CHAT, COMPLETIONS, ENDPOINTS, serving, streamed_text

LLAMA = [bytes([byte]) for byte in "🦙".encode()]
CASES = {
    "four bytes in four tokens": (["a", *LLAMA, "b"], {}, "a🦙b"),
    "cut by the limit": (["a", *LLAMA], {"max_tokens": 3}, "a\ufffd"),
    "a lone bad byte": (["a", b"\xff", "b"], {}, "a\ufffdb"),
    "over three tokens": (["one ", "E", "N", "D", " two"], {"stop": "END"}, "one "),
    "starting inside a token": (["one EN", "D two"], {"stop": ["END"]}, "one "),
    "ending on half of one": (["one ", "EN"], {"stop": "END"}, "one EN"),
    "half of one at the limit": (["one ", "EN", "D"], {"stop": "END", "max_tokens": 2}, "one EN"),
    "a false start": (["E", "E", "EN", "END"], {"stop": "END"}, "EEEN"),
    "made of split characters": (["a", *LLAMA, "b"], {"stop": "🦙"}, "a"),
    "an empty stop string is none": (["a", "b"], {"stop": [""]}, "ab"),
    "line breaks stay inside their event": (["a\n\ndata: x\r\n\u2028"], {}, "a\n\ndata: x\r\n\u2028"),
}


@pytest.mark.parametrize(("script", "options", "expected"), CASES.values(), ids=CASES)
async def test_streamed_equals_unstreamed_through_every_interface(script, options, expected):
    async with serving(ScriptedBackend(script, step_seconds=0.003)) as server:
        async with server.engine.chat(HI, **options) as reply:
            texts = [event.text async for event in reply if isinstance(event, killcord.Text)]
            assert "".join(texts) == (await reply.collect()).text == expected
        for path in (CHAT, COMPLETIONS):
            body = ENDPOINTS[path]("Hi") | options
            choice = (await server.http.post(path, json=body)).json()["choices"][0]
            assert choice.get("message", {}).get("content", choice.get("text")) == expected
            assert (
                streamed_text((await server.http.post(path, json=body | {"stream": True})).text) == expected
            )


async def test_logprobs_cover_the_text_and_none_of_the_stop_string():
    backend = ScriptedBackend(["a", *LLAMA, "E", "b", "E", "ND"])
    async with killcord.open_engine(backend) as engine, engine.chat(HI, stop="END", logprobs=2) as reply:
        choice = (await reply.collect()).choices[0]
    assert b"".join(logprob.piece for logprob in choice.logprobs).decode() == choice.text == "a🦙Eb"
    assert {len(logprob.alternatives) for logprob in choice.logprobs} == {2}
    assert (choice.finished.cause, choice.finished.stop_string) == ("stop_string", "END")


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_the_cut_does_not_depend_on_how_the_text_is_split(pieces, stops):
    whole = "".join(pieces)
    ends = [(end, end - len(s)) for end in range(len(whole) + 1) for s in stops if whole[:end].endswith(s)]
    matcher, sent = StopStrings(tuple(stops)), ""
    for piece in pieces:
        sent += matcher.feed(piece)
        if matcher.matched:
            break
    assert sent + matcher.flush() == (whole[: min(ends)[1]] if ends else whole)
