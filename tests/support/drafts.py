"""Backends on which drafts are sure to be made, and proposers for scripted ones."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np

from killcord import Settings
from killcord.backend.draft_model import DraftModel
from killcord.backend.following import ProposingBackend
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from killcord.testing import ScriptedBackend


class Eager:
    """A seeded request goes by guessed costs, and these say that drafts are all but free. It counts calls."""

    def __init__(self, loader):
        self._loader = loader
        self.calls = Counter()

    def load(self, settings, report):
        self.backend = self._loader.load(settings, report)
        traits = replace(self.backend.info.drafts, exponent=0.1, cell_cost=0, proposer_cost=0.01)
        self.info = replace(self.backend.info, drafts=traits)
        return self

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.backend, name)


class Erring(ScriptedBackend):
    """Babbles as the others do, but for one token in five."""

    def step(self, chunks):
        logits = super().step(chunks)
        logits[logits[:, -1] % 5 == 0, ord("#")] = 1
        return logits


class WithDraftModel:
    def __init__(self, model, draft):
        self.model, self.draft = model, draft

    def load(self, settings, report):
        model, draft = self.model.load(settings, report), self.draft.load(settings, report)
        return ProposingBackend(model, DraftModel(draft, model.tokenizer.size, 0.02))


def undrafted_logits(path, prompt, reply):
    """Before each token of the reply, computed one at a time."""
    settings = Settings(drafts=False, threads=1, slots=1, kv_tokens=2048)
    with closing(LlamaLoader(path).load(settings, lambda progress: None)) as backend:
        tokens = np.array([*prompt, *reply], np.int32)
        rows = [backend.step([Chunk(0, 0, tokens[: len(prompt)], 1, 0)])[0].copy()]
        rows += (
            backend.step([Chunk(0, at, tokens[at : at + 1], 1, 0)])[0].copy()
            for at in range(len(prompt), len(tokens) - 1)
        )
    return np.array(rows)
