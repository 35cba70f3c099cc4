"""An engine whose logits can be compared with those of a cold run."""

import random
import string
from contextlib import asynccontextmanager

import numpy as np

import killcord
from support.engines import collect

# Batches of different shapes round differently. A test shows that one wrong token moves the logits more.
TOLERANCE = 0.005


def prose(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + "    ", k=length - 1)) + "."


def turns(system, *contents):
    roles = ["user", "assistant"] * len(contents)
    rest = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return [{"role": "system", "content": system}, *rest]


def length_of(messages):
    """In ChatML with a token for each byte: two markers and two line breaks for each."""
    return sum(len(message["role"]) + len(message["content"]) + 4 for message in messages)


class Recorder:
    """Wraps a backend, and keeps the logits that followed each context."""

    def __init__(self, loader):
        self._loader = loader
        self.logits = []
        self.before_step = lambda chunks: None

    def load(self, settings, report):
        self.backend = self._loader.load(settings, report)
        return self

    def step(self, chunks):
        self.before_step(chunks)
        logits = self.backend.step(chunks)
        self.logits += list(logits.copy())
        return logits

    def __getattr__(self, name):
        return getattr(self.backend, name)


class Probe:
    def __init__(self, engine, recorder, letters):
        self.engine = engine
        self.recorder = recorder
        # Replies made of letters come back as the same tokens when they are sent as history.
        self.options = {"temperature": 0, "logit_bias": dict.fromkeys(letters, 100), "max_tokens": 12}

    async def ask(self, messages, **options):
        self.recorder.logits.clear()
        return await collect(self.engine.chat(messages, **self.options | options))

    async def distance_from_cold(self, messages):
        """The reply with the cache, and how far its first logits lie from those of a cold run."""
        result = await self.ask(messages)
        warm = self.recorder.logits[0]
        assert (await self.ask(messages, namespace=None, max_tokens=1)).usage.cached_tokens == 0
        return result, float(np.abs(warm - self.recorder.logits[0]).max())

    async def checked(self, messages):
        result, distance = await self.distance_from_cold(messages)
        assert distance < TOLERANCE
        return result

    @property
    def totals(self):
        return self.engine.status().totals


@asynccontextmanager
async def probing(loader, **settings):
    recorder = Recorder(loader)
    # One thread: for models this small a second only adds waiting.
    async with killcord.open_engine(recorder, **{"threads": 1, "kv_tokens": 16384} | settings) as engine:
        yield Probe(engine, recorder, await engine.tokenize(string.ascii_lowercase))
