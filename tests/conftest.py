import functools
import gc
import signal
import sys

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The SDKs and the collected tests stay to the end, and each full garbage collection would walk them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def bytecode_for_child_processes(tmp_path_factory):
    """Where Python may not write bytecode, each process would compile all that it imports again."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(scope="session")
def smollm():
    """The real model's GGUF, downloaded and imported on first use."""
    from killcord.models import find_model
    from support.reference import MODEL

    return find_model(MODEL, lambda progress: None).path


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of a small random-weight GGUF of a real architecture."""
    from killcord.testing.random_weights import write_random_model

    @functools.cache
    def path_of(shape):
        path = tmp_path_factory.mktemp("models") / f"{shape}.gguf"
        write_random_model(path, shape)
        return path

    return path_of


@pytest.fixture(scope="session")
def stand_in():
    """The address of an RPC worker. While an engine of this process is open on it, it serves no other."""
    from support.stand_in import lender

    with lender() as (_, address):
        yield address


@pytest.fixture(scope="session")
def two_stand_ins(stand_in):
    """Two addresses, of which the first is `stand_in`."""
    from support.stand_in import lender

    with lender() as (_, address):
        yield stand_in, address
