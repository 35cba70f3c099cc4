"""What becomes of a loaded model when its file is overwritten, replaced or deleted."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
import trio

import killcord
from killcord.backend.llama import files, machine
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from killcord.testing import ScriptedBackend
from killcord.testing.random_weights import write_random_model
from models.ggufs import rewrite
from support.engines import collect, until
from support.processes import REAL, server_process
from support.serving import COMPLETIONS, events_of, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")

SMALL = {"slots": 2, "kv_tokens": 512, "threads": 1}
ASK = {"prompt": "Once", "temperature": 0, "max_tokens": 8}
NAMED = ASK | {"model": "m"}
WRITTEN = "the model's file was written to while in use"


@pytest.fixture
def path(tiny_model, folder):
    return Path(shutil.copy(tiny_model("tiny-llama"), folder / "m.gguf"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of the same size as `path`, with other weights."""
    path = tmp_path_factory.mktemp("other") / "other.gguf"
    write_random_model(path, "tiny-llama", seed=1)
    return path


@pytest.fixture(params=["leased", "in memory", "only mapped"])
def holding(request, monkeypatch):
    if request.param != "leased":
        monkeypatch.setattr(files, "_lease", lambda descriptor: False)
    if request.param == "only mapped":
        monkeypatch.setattr(machine, "spare_memory", lambda mapped: 0)
    return request.param


def load(path, report=lambda progress: None):
    return closing(LlamaLoader(killcord.LocalModel("m", path)).load(killcord.Settings(**SMALL), report))


def logits(backend):
    backend.clear()
    return backend.step([Chunk(0, 0, np.arange(8, dtype=np.int32), 1, 8)]).tolist()


async def answer_of(path):
    async with killcord.open_engine(path, **SMALL) as engine:
        return (await collect(engine.complete(**ASK))).text


async def answer_from(server):
    return (await server.http.post(COMPLETIONS, json=NAMED)).json()["choices"][0]["text"]


def test_a_copy_in_mid_stream_fails_the_stream_and_the_new_model_serves(path, other, capfd):
    expected = trio.run(answer_of, other)
    with server_process(*REAL, path, "--threads", 1) as (_, url), httpx.Client(base_url=url) as http:
        endless = ASK | {"stream": True, "max_tokens": 8000, "ignore_eos": True}
        with http.stream("POST", COMPLETIONS, json=endless) as response:
            subprocess.run(["cp", other, path], check=True)
            response.read()
        assert WRITTEN in events_of(response.text)[-1]["error"]["message"]
        assert http.post(COMPLETIONS, json=ASK).json()["choices"][0]["text"] == expected
    assert f"{path} is being written to" in capfd.readouterr().err


@pytest.mark.parametrize("mode", ["wb", "r+b"], ids=["truncating", "in place"])
async def test_an_idle_model_that_is_overwritten_gives_503_and_is_loaded_again(
    path, other, holding, mode, caplog
):
    async with serving(path, **SMALL) as server:
        before = await answer_from(server)
        assert (str(path) in await trio.Path("/proc/self/maps").read_text()) == (holding != "in memory")
        assert ("may crash" in caplog.text) == (holding == "only mapped")
        async with await trio.open_file(path, mode) as file:
            await file.write(other.read_bytes())
        await until(lambda: "is being written to" in caplog.text)
        response = await server.http.post(COMPLETIONS, json=ASK)
        assert (response.status_code, WRITTEN in response.text) == (503, True)
        await until(lambda: server.service.models.all[0].state == "unloaded")
        assert (await server.http.get("/health")).status_code == 200
        assert await answer_from(server) == await answer_of(other) != before


async def test_a_request_that_still_holds_the_old_model_does_not_delay_the_new(path, other):
    async with serving(path, **SMALL) as server:
        async with server.service.models.all[0].use():
            shutil.copy(other, path)
            assert (await server.http.post(COMPLETIONS, json=ASK)).status_code == 503
            assert await answer_from(server) == await answer_of(other)


def test_a_writer_waits_until_the_weights_are_out_of_use(path, other):
    before, interrupted = path.read_bytes(), threading.Event()
    with closing(files.ModelFiles([path])) as held:
        held.on_write = interrupted.set
        with pytest.raises(killcord.EngineUnavailable, match=WRITTEN), held.unchanged():
            writer = subprocess.Popen(["cp", other, path])
            assert interrupted.wait(60)
            during = writer.poll(), path.read_bytes() == before
        assert (during, writer.wait(), path.read_bytes() == other.read_bytes()) == ((None, True), 0, True)


def test_a_mapped_file_with_no_lease_is_looked_at_before_each_step(path, monkeypatch):
    monkeypatch.setattr(files, "_lease", lambda descriptor: False)
    monkeypatch.setattr(machine, "spare_memory", lambda mapped: 0)
    with load(path) as backend:
        os.truncate(path, 0)
        with pytest.raises(killcord.EngineUnavailable, match=WRITTEN):
            logits(backend)


@pytest.mark.parametrize("index", [0, -1])
def test_every_part_of_a_split_model_is_watched(path, index):
    parts = rewrite(path, path.with_name("split.gguf"), tensors_per_part=16)
    with load(parts[0]) as backend, load(path) as whole:
        assert (len(parts), logits(backend)) == (3, logits(whole))
        os.truncate(parts[index], 0)
        with pytest.raises(killcord.EngineUnavailable, match=WRITTEN):
            logits(backend)


def test_a_write_during_the_load_ends_it(path):
    def write(progress):
        with pytest.raises(BlockingIOError):
            os.open(path, os.O_WRONLY | os.O_NONBLOCK)

    with pytest.raises(killcord.ModelError, match=WRITTEN):
        load(path, write)
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_renaming_over_the_file_or_deleting_it_changes_nothing(path, other, holding, change):
    with load(path) as backend:
        before = logits(backend)
        if change == "replaced":
            Path(shutil.copy(other, path.with_name("new"))).replace(path)
            os.truncate(path, 0)
        else:
            path.unlink()
        backend._files.check(afresh=True)
        assert logits(backend) == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "cannot read the model's file: No such file"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "corrupted or incomplete"),
        (lambda path: path.write_text("not a model"), "magic"),
        (lambda path: path.open("ab"), "the model's file is open for writing"),
    ],
    ids=["deleted", "cut short", "no GGUF", "being written"],
)
async def test_a_model_that_cannot_be_loaded_again_gives_503_with_the_cause(path, other, spoil, cause):
    async with serving(ScriptedBackend(), others={"m": killcord.LocalModel("m", path)}, **SMALL) as server:
        await answer_from(server)
        await server.http.post("/models/unload", json={"model": "m"})
        spoiled = spoil(path)
        response = await server.http.post(COMPLETIONS, json=NAMED)
        assert (response.status_code, "/" in response.text) == (503, False)
        assert cause in response.json()["error"]["message"]
        if hasattr(spoiled, "close"):
            spoiled.close()
        shutil.copy(other, path)
        assert await answer_from(server) == await answer_of(other)
