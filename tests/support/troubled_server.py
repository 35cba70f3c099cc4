"""`killcord serve` with a scripted model and a trouble: python troubled_server.py TROUBLE WHEN [FLAGS...].

WHEN is `fetch`, `load`, `exit`, or `status` for each request to /status.
"""

import ctypes
import itertools
import logging
import os
import sys
import threading

import killcord
from killcord.testing import ScriptedBackend
from killcord_server import __main__, serve_command
from killcord_server.monitor import report


def hold_the_thread():
    os.write(1, b"Held\n")
    threading.Event().wait()


def hold_the_gil():
    """For ever, and from before it says so: no bytecode runs inside `sum`."""
    sum(itertools.chain(map(ctypes.PyDLL(None).write, [1], [b"Held\n"], [5]), itertools.repeat(0)))


def log_lines(count):
    def log():
        for _ in range(count // 2):
            logging.getLogger("other").warning("." * 200)

    (thread := threading.Thread(target=log)).start()
    for _ in range(count // 2):
        sys.stderr.write("." * 200 + "\n")
    thread.join()


TROUBLES = {
    "thread": hold_the_thread,
    "gil": hold_the_gil,
    "burst": lambda: log_lines(5000),
    "flood": lambda: log_lines(30_000),
}


def troubled(moment, function):
    def wrapper(*arguments, **options):
        if moment == when:
            TROUBLES[trouble]()
        return function(*arguments, **options)

    return wrapper


async def fetch(model, on_progress, with_head):
    on_progress(killcord.Progress("Fetching", 0, None))
    return killcord.LocalModel(model, None)


if __name__ == "__main__":
    trouble, when = sys.argv[1:3]
    sys.argv[1:3] = ["serve", "scripted"]
    backend = ScriptedBackend("ok")
    backend.load = troubled("load", backend.load)
    report.status = troubled("status", report.status)
    serve_command.fetch_model = troubled("fetch", fetch)
    serve_command.open_engine = lambda local, **settings: killcord.open_engine(backend, **settings)
    try:
        __main__.main()
    finally:
        troubled("exit", lambda: None)()
