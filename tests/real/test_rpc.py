"""Lending devices, and borrowing them from workers that are there, absent or lost."""

import signal
import socket
import struct
import threading
from contextlib import contextmanager
from ctypes import c_char_p, c_void_p

import psutil
import pytest

import killcord
from killcord.backend.llama import build, rpc
from killcord.backend.llama.native import call
from support.stand_in import lender, skip_without_rpc


def refusal(*endpoints):
    with pytest.raises(killcord.ModelError) as error:
        rpc.rpc_devices(endpoints)
    return str(error.value)


@contextmanager
def impostor(answer):
    """Says `answer` to everybody, and hangs up."""

    def serve():
        while (connection := listener.accept()[0]).recv(33, socket.MSG_WAITALL):
            with connection:
                connection.sendall(answer)
        connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve)).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            socket.create_connection(listener.getsockname()).close()
            thread.join()


def test_each_worker_gives_its_device_and_nobody_else_sees_it(two_stand_ins):
    before = build.usable_devices()
    devices = rpc.rpc_devices(two_stand_ins)
    names = [call("ggml_backend_dev_description", c_char_p, c_void_p(it)).decode() for it in devices]
    assert names == list(two_stand_ins)
    assert build.usable_devices() == before


def test_a_worker_that_this_process_uses_is_found_again_under_any_name(stand_in):
    by_name = stand_in.replace("127.0.0.1", "localhost")
    with rpc.watched_load([stand_in], 30):
        assert rpc.rpc_devices([by_name]) == rpc.rpc_devices([stand_in])
    assert "named twice" in refusal(stand_in, by_name)


@pytest.mark.parametrize(
    "address", ["", "127.0.0.1", ":50052", "127.0.0.1:0", "127.0.0.1:65536", "[::1]:50052"]
)
def test_a_bad_address_is_refused(address):
    assert "give HOST:PORT" in refusal(address)


def test_a_build_without_rpc_names_the_fix(monkeypatch):
    monkeypatch.setattr(rpc, "backend_named", lambda name: None)
    assert "-DGGML_RPC=ON" in refusal("127.0.0.1:50052")
    assert rpc.rpc_devices([]) == []


def test_a_worker_that_is_absent_or_silent_is_refused(monkeypatch):
    skip_without_rpc()
    monkeypatch.setattr(rpc, "_ANSWER_SECONDS", 0.1)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        assert f"cannot reach the RPC worker {address}" in refusal(address)
        listener.listen()
        assert f"{address} did not answer" in refusal(address)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "does not speak this version"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak this version"),
        (struct.pack("<Q3B25x", 28, 3, 6, 0), "version mismatch: 3.6.0"),
    ],
    ids=["hangs up", "HTTP", "older"],
)
def test_another_protocol_or_version_is_refused(answer, cause):
    skip_without_rpc()
    with impostor(answer) as address:
        assert cause in refusal(address)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_lends_on_loopback_until_a_signal(number, monkeypatch):
    monkeypatch.setenv("KILLCORD_HOST", "127.0.0.2")
    with lender() as (process, address):
        [worker] = psutil.Process(process.pid).children()
        assert [f"{it.laddr.ip}:{it.laddr.port}" for it in worker.net_connections()] == [address]
        assert address.startswith("127.0.0.1:")
        process.send_signal(number)
        assert process.wait(5) == 0
        assert not worker.is_running()


async def test_lending_says_why_it_cannot_begin(stand_in):
    with pytest.raises(killcord.KillcordError, match=r"cannot listen .* in use"):
        await killcord.lend_devices(int(stand_in.split(":")[1]))
    with pytest.raises(killcord.KillcordError, match=r"no device 'GPU9'.* have .*CPU"):
        await killcord.lend_devices(0, devices=["GPU9"])
    for wrong in ({"port": 65536}, {"port": 0, "threads": 0}):
        with pytest.raises(killcord.InvalidSettings):
            await killcord.lend_devices(**wrong)
