"""Small helpers for tests that drive an engine."""

import threading

import trio

HI = [{"role": "user", "content": "Hi"}]


def user(text):
    return [{"role": "user", "content": text}]


async def until(condition, seconds=10):
    """The limit only keeps a failing test from hanging; no test is meant to come near it."""
    with trio.fail_after(seconds):
        while not condition():
            await trio.sleep(0.001)


async def collect(scope):
    async with scope as reply:
        return await reply.collect()


def load(engine):
    status = engine.status()
    return status.running, status.waiting


async def assert_free(engine, backend):
    """Nothing runs or waits, nothing more is computed, and the next request is answered."""
    await until(lambda: load(engine) == (0, 0))
    computed = backend.computed_tokens
    await trio.sleep(0.03)
    assert backend.computed_tokens == computed
    assert (await collect(engine.chat(HI, max_tokens=2))).usage.completion_tokens >= 1


class Gate:
    """A `before_step` that holds the worker inside a step, so that tests need no timing."""

    def __init__(self, after=0):
        self.held = False
        self._free_steps = after
        self._opened = threading.Event()

    def __call__(self, step):
        self._free_steps -= 1
        if self._free_steps < 0:
            self.held = True
            self._opened.wait(60)

    async def reached(self):
        await until(lambda: self.held)

    def open(self):
        self._opened.set()
