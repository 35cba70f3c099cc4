"""Costly requests against a server in a process of its own, and what its other clients notice.

As a program, `siege.py URL PID` is those other clients: one stream, and a poll of /health and of memory.
They have their own process, so that making a request of 16 MB does not show in their times.
"""

import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
import trio

MEMORY_CAP = 2 * 2**30  # of address space, beyond what the server has at rest
CLIENTS = 6
FLAGS = ("--checkpoint-bytes", 2**24)  # The cache is meant to fill its budget, which is gigabytes by default.


@dataclass
class Siege:
    statuses: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    longest_gap: float = 0
    slowest_health: float = 0
    memory_growth: int = 0
    streamed_tokens: int = 0
    busy_after: float = 0  # the share of a core in use, from a second after the last hang-up

    def check(self):
        assert self.faults == []
        assert set(self.statuses) == {200, 400, "left"}, self.statuses
        assert self.streamed_tokens > 0
        assert self.longest_gap < 0.5 and self.slowest_health < 0.5, self
        assert self.memory_growth < 500 * 10**6, self
        assert self.busy_after < 0.05, self


def besiege(process, url, count, seed):
    server, siege = psutil.Process(process.pid), Siege()
    httpx.post(url + "/v1/completions", json={"prompt": "Hi", "max_tokens": 2}, timeout=60)
    server.rlimit(psutil.RLIMIT_AS, (server.memory_info().vms + MEMORY_CAP,) * 2)
    command = [sys.executable, "-P", __file__, url, str(process.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as others:
        others.stdout.readline()
        trio.run(_send_all, url, count, seed, siege)
        vars(siege).update(json.loads(others.communicate()[0]))
    trio.run(_send_all, url, 2 * CLIENTS, seed + 1, siege, True)
    time.sleep(1)
    before = _cpu_seconds(server)
    time.sleep(0.8)
    siege.busy_after = (_cpu_seconds(server) - before) / 0.8
    return siege


async def _send_all(url, count, seed, siege, all_leave=False):
    from support.costly_requests import costly_request

    numbers = iter(range(count))

    async def client():
        for number in numbers:
            chance, leaves = random.Random(f"{seed}/{number}"), all_leave or number % 2
            path, body = costly_request(chance, leaves)
            status = "left"
            with trio.move_on_after(2 ** chance.uniform(-8, 0) if leaves else 600):
                async with http.stream("POST", path, content=body) as response:
                    tail = b""
                    async for data in response.aiter_raw():
                        tail = (tail + data)[-500:]
                    if response.status_code >= 500 or (response.is_success and b'"error":{' in tail):
                        siege.faults.append((number, path, tail))
                    status = response.status_code
            if status == "left" and not leaves:
                siege.faults.append((number, path, "no answer"))
            siege.statuses[status] += 1

    async with httpx.AsyncClient(base_url=url, timeout=None) as http, trio.open_nursery() as clients:
        for _ in range(CLIENTS):
            clients.start_soon(client)


def _cpu_seconds(server):
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _memory(server):
    """Forked processes share pages, which count once."""
    total = server.memory_info().rss
    for child in server.children(recursive=True):
        with suppress(OSError, IndexError):
            total += 1024 * int(
                Path(f"/proc/{child.pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
            )
    return total


def _bystanders(url, server):
    seen, at_rest = Counter(), _memory(server)

    def note(name, value):
        seen[name] = max(seen[name], value)

    def stream():
        while True:
            body = {"prompt": f"Story {seen['streamed_tokens']}:", "max_tokens": 2000, "ignore_eos": True}
            with httpx.stream(
                "POST", url + "/v1/completions", json=body | {"stream": True}, timeout=None
            ) as reply:
                last = None
                for line in reply.raise_for_status().iter_lines():
                    assert '"error":{' not in line, line
                    if '"text":"' in line and (
                        last or '"text":""' not in line
                    ):  # not a keep-alive in the queue
                        note("longest_gap", time.monotonic() - (last or time.monotonic()))
                        last = time.monotonic()
                        seen["streamed_tokens"] += 1

    def health():
        with httpx.Client(base_url=url, timeout=None) as http:
            while True:
                note("slowest_health", http.get("/health").raise_for_status().elapsed.total_seconds())
                time.sleep(0.05)

    def memory():
        while True:
            note("memory_growth", _memory(server) - at_rest)
            time.sleep(0.1)

    threads = [threading.Thread(target=watch, daemon=True) for watch in (stream, health, memory)]
    for thread in threads:
        thread.start()
    print("watching", flush=True)
    sys.stdin.read()
    assert all(thread.is_alive() for thread in threads)
    print(json.dumps(dict(seen)))


if __name__ == "__main__":
    _bystanders(sys.argv[1], psutil.Process(int(sys.argv[2])))
