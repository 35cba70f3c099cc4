"""The client, against answers good and bad."""

import json
import shutil
import ssl
import subprocess

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from killcord.testing import ScriptedBackend
from killcord_load.client import wire
from killcord_load.client.client import Client
from killcord_load.client.errors import RequestFailed
from killcord_load.client.receiving import EventSplitter, ReceivedReply
from killcord_load.client.values import ChatMessage, Query, ReportedUsage
from killcord_load.client.wire import Address
from load.mocks import Peer, events, listening, response
from load.storm_mocks import Slotted
from support.serving import serving

ASK = Query([ChatMessage("user", "Hi")], max_tokens=3)
STREAM = b': ping\n\ndata: {"a":1}\r\n\r\nevent: x\ndata:one\ndata: two\n\ndata: \xe2\x82\xac\n\ndata: cut'


async def heard_from(raw, streamed=True):
    async with listening(lambda path, body, stream: stream.send_all(raw)) as url:
        try:
            return await Client(Address.parse(url)).ask(ASK, streamed=streamed)
        except RequestFailed as error:
            return error


@given(st.lists(st.integers(0, len(STREAM))).map(sorted))
def test_events_do_not_depend_on_where_the_bytes_were_split(cuts):
    splitter = EventSplitter()
    pieces = [STREAM[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert [data for piece in pieces for data in splitter.feed(piece)] == [
        b'{"a":1}',
        b"one\ntwo",
        "€".encode(),
    ]


@pytest.mark.parametrize(
    ("url", "normal"),
    [
        ("http://localhost:8080/v1/", "http://localhost:8080"),
        ("https://Example.test:443/my llm/v1", "https://example.test/my%20llm"),
        ("http://[::1]:81", "http://[::1]:81"),
    ],
)
def test_urls_are_normalised(url, normal):
    assert str(Address.parse(url)) == normal


async def test_only_text_is_timed_and_only_usage_counts_tokens():
    deltas = [{"role": "assistant", "content": ""}, {}, {"reasoning_content": "so "}, {"content": "a b c"}]
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 2}}
    last = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage}
    heard = await heard_from(response(events(*({"choices": [{"delta": delta}]} for delta in deltas), last)))
    assert (heard.text, len(heard.text_times), heard.usage) == ("so a b c", 2, ReportedUsage(9, 4, 2))


@pytest.mark.parametrize("streamed", [True, False])
async def test_anthropics_messages_are_read_like_openais(streamed):
    peer, chat = Slotted(), [ChatMessage("system", "Be brief."), ChatMessage("user", "Hi")]
    async with peer.serve() as url:
        heard = await Client(Address.parse(url), api="anthropic").ask(Query(chat, 3), streamed=streamed)
    (body,) = peer.bodies
    assert (body["system"], body["messages"]) == ("Be brief.", [{"role": "user", "content": "Hi"}])
    assert (heard.text, heard.usage) == (
        "word " * 3,
        ReportedUsage(len(json.dumps(body["messages"])) // 4, 3, 2),
    )


async def test_http2_carries_bodies_larger_than_its_window():
    async with serving(ScriptedBackend()) as server:
        client = Client(Address.parse(server.url))
        answer = await client.fetch("/tokenize", {"content": "a" * 100_000}, http2=True)
    assert len(json.loads(answer)["tokens"]) == 100_000


async def test_broken_utf8_from_a_model_is_only_text():
    body = b'{"choices": [{"text": "a\xe2", "finish_reason": "length"}]}'
    assert (await heard_from(response(body), streamed=False)).text == "a\ufffd"


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "without an answer"),
        (b"SSH-2.0\r\n\r\n", "not whole HTTP"),
        (response(b"0123456789")[:-5], "not whole HTTP"),
        (response(b"<html>\x1b[2J\nBad gateway", 502), "HTTP 502: <html> [2J Bad gateway"),
        (response(b'{"error": "busy"}', 429), 'HTTP 429: {"error": "busy"}'),
        (response(b"data: {\n\n"), "not the JSON expected"),
        (response(events({"choices": 7})), "not the JSON expected"),
        (response(events({"error": {"message": "out of memory"}})), "an error: out of memory"),
        (response(events({"choices": [{"text": "a"}]})), "without a finish reason"),
        (response(b"x" * 5000), "longer than 4096 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_answer_is_one_line(raw, message, monkeypatch):
    monkeypatch.setattr(wire, "MAX_ANSWER_BYTES", 4096)
    error = await heard_from(raw)
    assert isinstance(error, RequestFailed)
    assert message in str(error)
    assert str(error).isprintable()


async def test_cancelling_hangs_up_and_keeps_what_was_heard():
    closed, heard = trio.Event(), ReceivedReply()

    async def answer(path, body, stream):
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n" + events({"choices": [{"text": "a"}]}))
        assert await stream.receive_some() == b""
        closed.set()

    async with listening(answer) as url:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: Client(Address.parse(url)).ask(ASK, streamed=True, into=heard))
            await heard.more_text.wait()
            nursery.cancel_scope.cancel()
        await closed.wait()
    assert (heard.text, heard.finished) == ("a", False)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_works_only_with_a_trusted_certificate(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)

    async def main():
        async with listening(Peer().answer, tls) as url:
            with pytest.raises(RequestFailed, match="CERTIFICATE_VERIFY_FAILED"):
                await Client(Address.parse(url)).ask(ASK, streamed=True)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            return await Client(Address.parse(url)).ask(ASK, streamed=True)

    assert trio.run(main).usage.completion_tokens == 3
