"""What clients have sent stays within one budget, wherever it waits."""

import tracemalloc
from contextlib import AsyncExitStack

import pytest
import trio

from killcord.testing import ScriptedBackend
from killcord_server.settings import Limits
from support.clients import Http2, connect, http1_request, read_until
from support.engines import HI, Gate, load, until
from support.serving import CHAT, serving

BUDGET = Limits(uploading_bytes=4_000_000)


def padded(size):
    return {"messages": HI, "max_tokens": 2, "padding": "x" * size}


async def until_a_large_body_gets(status, server):
    """Alone it just fits. Being no chat, it then gets a 400 and needs no slot."""
    with trio.fail_after(10):
        while (await server.http.post(CHAT, content=b" " * 790_000)).status_code != status:
            await trio.sleep(0.01)


async def test_an_upload_counts_while_it_pauses_and_then_gets_408():
    limits = Limits(uploading_bytes=BUDGET.uploading_bytes, upload_pause_seconds=1)
    async with serving(ScriptedBackend("ok"), limits) as server, await connect(server.port) as paused:
        await paused.send_all(http1_request(CHAT, padded(300_000))[:-5])
        await until_a_large_body_gets(503, server)
        assert (await server.chat()).status_code == 200
        assert (await read_until(paused, b"}}")).startswith(b"HTTP/1.1 408")
        await until_a_large_body_gets(400, server)


@pytest.mark.parametrize("http2", [False, True])
async def test_a_body_counts_until_its_request_ends(http2):
    async with serving(ScriptedBackend(step_seconds=0.01), BUDGET) as server:
        async with await connect(server.port) as stream:
            body = padded(300_000) | {"max_tokens": 30_000}
            await (Http2(stream).post(CHAT, body) if http2 else stream.send_all(http1_request(CHAT, body)))
            await until(lambda: load(server.engine) == (1, 0))
            assert (await server.http.post(CHAT, json=padded(790_000))).status_code == 503
        await until_a_large_body_gets(400, server)


async def test_a_crowd_of_modest_bodies_is_bounded_and_leaves_room_for_smaller_ones():
    async with serving(ScriptedBackend("ok"), BUDGET) as server, await connect(server.port) as stream:
        client = Http2(stream)
        window = client.connection.local_flow_control_window
        for _ in range(50):
            stream_id = await client.begin(CHAT)
            for _ in range(10):
                await client.read_until(
                    lambda: window(client.connection.highest_outbound_stream_id) >= 10_000
                )
                client.connection.send_data(stream_id, b" " * 10_000)
                await client.flush()
        await client.read_until(lambda: len(client.statuses) >= 14)
        assert list(client.statuses.values()) == [503] * 14  # 36 leave four times their size free
        assert (await server.http.post(CHAT, json=padded(50_000))).status_code == 200


async def test_pipelined_bodies_count_and_are_answered_in_their_turn():
    gate = Gate()
    async with serving(ScriptedBackend(before_step=gate), BUDGET) as server:
        async with await connect(server.port) as client:
            await client.send_all(http1_request(CHAT, padded(0)) + 3 * http1_request(CHAT, padded(400_000)))
            await until_a_large_body_gets(503, server)
            gate.open()
            assert (await read_until(client, b'"usage"', 4)).count(b"HTTP/1.1 200") == 4
            await until_a_large_body_gets(400, server)


@pytest.mark.parametrize("header", [b"", b"Connection: close\r\n", b"Upgrade: websocket\r\n"])
async def test_pipelining_beyond_the_budget_is_dropped_and_neither_fails_a_request_nor_hides_a_hang_up(
    header,
):
    gate = Gate()
    first = http1_request(CHAT, padded(0)).replace(b"Host:", header + b"Host:")
    flood = http1_request(CHAT, padded(15_000_000))
    async with serving(ScriptedBackend(before_step=gate), BUDGET) as server, AsyncExitStack() as stack:
        stays, leaves, *_ = clients = [
            await stack.enter_async_context(await connect(server.port)) for _ in range(4)
        ]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for client in clients:
            await client.send_all(first)
            await client.send_all(flood)
        await until(lambda: sum(load(server.engine)) == 4)
        assert tracemalloc.get_traced_memory()[1] < 2 * BUDGET.uploading_bytes

        await leaves.send_eof()
        await until(lambda: server.engine.status().totals.cancelled == 1)
        await until_a_large_body_gets(400, server)
        gate.open()
        answer = b"".join([data async for data in stays]).lower()
    assert (answer.count(b"http/1.1 "), answer[9:12], b"connection: close" in answer) == (1, b"200", True)


async def test_a_body_that_no_view_reads_is_not_kept_while_the_answer_waits():
    async with serving(ScriptedBackend(), BUDGET) as server, await connect(server.port) as stream:
        client = Http2(stream)
        client.connection.update_settings({4: 0})  # no window for any answer's body
        stream_id = await client.begin("/nowhere")
        await client.send_body(stream_id, b" " * 700_000)
        assert (client.statuses, client.ended) == ({stream_id: 404}, set())
        assert (await server.http.post(CHAT, json=padded(790_000))).status_code == 200
