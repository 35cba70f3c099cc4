from functools import partial

import pytest

from killcord.backend.llama.loader import LlamaLoader
from killcord.testing import ScriptedBackend
from support.placed import PLACED, Placed

SCRIPTED = ["attention", "window", "recurrent"]
REAL = ["tiny-llama", "tiny-gemma3", "tiny-qwen35", "tiny-mamba"]


@pytest.fixture(params=[*SCRIPTED, *REAL, "hybrid on two GPUs"])
def new_model(request, tiny_model):
    """Every kind of memory, scripted and real. Each has a token for each byte, and ChatML."""
    if request.param in SCRIPTED:
        return partial(ScriptedBackend, memory=request.param, sequence_ids=24)
    if request.param in PLACED:
        return partial(Placed, request.param, request)
    return partial(LlamaLoader, tiny_model(request.param))


@pytest.fixture
def model(new_model):
    return new_model()
