from functools import partial

import pytest

from killcord.backend.llama.loader import LlamaLoader
from killcord.testing import ScriptedBackend
from support.placed import PLACED, Placed

SCRIPTED = ["attention", "window", "recurrent"]
REAL = ["tiny-llama", "tiny-gemma3", "tiny-qwen35", "tiny-mamba"]


def loader(request):
    """Each has a token for each byte, and ChatML."""
    if request.param in SCRIPTED:
        return ScriptedBackend(memory=request.param, sequence_ids=24)
    if request.param in PLACED:
        return Placed(request.param, request)
    return LlamaLoader(request.getfixturevalue("tiny_model")(request.param))


@pytest.fixture(params=[*SCRIPTED, *REAL, "hybrid on two GPUs"])
def model(request):
    """Every kind of memory, scripted and real."""
    return loader(request)


@pytest.fixture(params=SCRIPTED + REAL)
def new_model(request):
    return partial(loader, request)
