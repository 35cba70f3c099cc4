"""Lending devices, and borrowing them from workers that are there, absent or lost."""

import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager
from ctypes import c_char_p, c_void_p

import httpx
import psutil
import pytest

import killcord
from killcord.backend.llama import build, rpc
from killcord.backend.llama.native import call
from support.processes import REAL, server_process
from support.stand_in import lender, skip_without_rpc

LOAD_AND_SILENCE = """
import os, signal, sys
from killcord import Settings
from killcord.backend.llama.loader import LlamaLoader

model, address, worker = sys.argv[1:]
settings = Settings(rpc=address, kv_tokens=512, stall_seconds=0.4)
LlamaLoader(model).load(settings, lambda progress: progress.done and os.kill(int(worker), signal.SIGSTOP))
"""


def worker_of(lending):
    [worker] = psutil.Process(lending.pid).children()
    return worker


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
    before = build.local_devices()
    devices = rpc.rpc_devices(two_stand_ins)
    names = [call("ggml_backend_dev_description", c_char_p, c_void_p(it)).decode() for it in devices]
    assert names == list(two_stand_ins)
    assert build.local_devices() == before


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


def test_a_silent_worker_gives_a_503_and_a_killed_one_an_exit_that_names_it(tiny_model, stand_in, capfd):
    def complete():
        return httpx.post(f"{url}/v1/completions", json={"prompt": "Hi", "max_tokens": 2}, timeout=20)

    with lender() as (lending, address):
        flags = ["--rpc", f"{stand_in},{address}", "--kv-tokens", 512, "--slots", 2, "--stall-seconds", 1]
        with server_process(*REAL, tiny_model("tiny-llama"), *flags) as (server, url):
            assert complete().status_code == 200
            (worker := worker_of(lending)).suspend()
            reply = complete()
            assert (reply.status_code, httpx.get(f"{url}/health").status_code) == (503, 503)
            assert "stuck" in reply.text
            worker.kill()
            assert (server.wait(5), lending.wait(5)) == (1, 1)
    errors = capfd.readouterr().err
    assert f"killcord: lost the RPC worker {address}:" in errors
    assert "killcord: the RPC worker was ended by signal 9" in errors


@pytest.mark.skipif(not psutil.LINUX, reason="other systems do not tell how long a connection has been quiet")
def test_a_worker_that_falls_silent_in_a_load_gives_an_exit_that_names_it(tiny_model, monkeypatch):
    monkeypatch.setenv("KILLCORD_HOST", "127.0.0.2")  # It is the server's, and must not move a worker.
    with lender() as (lending, address):
        worker = worker_of(lending)
        assert [it.laddr.ip for it in worker.net_connections()] == ["127.0.0.1"]
        command = [sys.executable, "-c", LOAD_AND_SILENCE, tiny_model("tiny-llama"), address, str(worker.pid)]
        load = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert load.returncode == 1
        assert f"killcord: the RPC worker {address} has been silent" in load.stderr
        lending.send_signal(signal.SIGINT)
        assert lending.wait(5) == 0
        assert not worker.is_running()


async def test_lending_says_why_it_cannot_begin(stand_in):
    with pytest.raises(killcord.KillcordError, match=r"cannot listen .* in use"):
        await killcord.lend_devices(int(stand_in.split(":")[1]))
    with pytest.raises(killcord.KillcordError, match=r"no device 'GPU9'.* have .*CPU"):
        await killcord.lend_devices(0, devices=["GPU9"])
    for wrong in ({"port": 65536}, {"port": 0, "threads": 0}):
        with pytest.raises(killcord.InvalidSettings):
            await killcord.lend_devices(**wrong)
