"""What leaves the pool comes back from RAM or from the disk, and gives the logits of a cold run."""

import errno
import logging
import os
import random
import stat
import threading
from contextlib import asynccontextmanager

import pytest
import trio

import killcord
from killcord.backend.llama import model as llama_model
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import NotRestored
from killcord.runtime import disk
from killcord.testing import ScriptedBackend
from support.engines import collect, load, until, user
from support.kills import kill_while_writing
from support.reuse import probing, prose, turns
from support.serving import serving

SYSTEM = prose("system", 600)


@pytest.fixture(params=["unforkable", "tiny-qwen35"])
def unforkable(request, tiny_model, monkeypatch):
    if request.param == "unforkable":
        return ScriptedBackend(memory="unforkable")
    monkeypatch.setattr(llama_model, "_UNFORKABLE", ("qwen35",))
    return LlamaLoader(tiny_model(request.param))


def files(folder):
    return sorted(folder.glob("*.kv"))


async def first_turn(probe, name, system=SYSTEM, length=700):
    """Gives the conversation with its next question."""
    reply = await probe.ask(turns(system, prose(name, length)))
    return turns(system, prose(name, length), reply.text, "And then?")


async def test_conversations_that_outgrow_the_pool_come_back_from_ram(model):
    async with probing(model, kv_tokens=2048) as probe:
        conversations = [await first_turn(probe, name) for name in range(5)]
        for conversation in conversations[:3]:
            result = await probe.checked(conversation)
            assert (result.cache.tier, result.cache.match) == ("ram", "extended")
            assert result.usage.prompt_tokens - result.usage.cached_tokens <= 31
        assert probe.totals.ram_tokens > 3 * 500


async def test_a_conversation_outlives_its_engine(model, tmp_path):
    async with probing(model, cache_dir=tmp_path / "new") as probe:
        conversation = await first_turn(probe, "a")
    for tier in ("disk", "disk"):  # The second time, from what a restored conversation left.
        async with probing(model, cache_dir=tmp_path / "new") as probe:
            result = await probe.checked(conversation)
            assert result.cache.tier == tier and result.usage.prompt_tokens - result.usage.cached_tokens <= 31
            assert probe.totals.disk_tokens == result.usage.cached_tokens
            conversation = turns(*(m["content"] for m in conversation), result.text, prose("more", 9))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new", *files(tmp_path / "new"))}
    assert modes == {0o700, 0o600} or os.name != "posix"


async def test_a_model_that_cannot_share_cells_gets_its_whole_state_back(unforkable, tmp_path):
    async with probing(unforkable, cache_dir=tmp_path) as probe:
        conversation = await first_turn(probe, "a")
        result = await probe.checked(conversation)
        assert result.cache.tier == "ram" and result.usage.cached_tokens > 1300
    async with probing(unforkable, cache_dir=tmp_path) as probe:
        result = await probe.checked(conversation)
        assert result.cache.tier == "disk" and result.usage.cached_tokens > 1330


@pytest.mark.parametrize("kind", ["attention", "window", "recurrent", "unforkable"])
@pytest.mark.parametrize("namespace", ["", None])
async def test_a_paused_request_resumes_from_ram(kind, namespace):
    requests = [
        killcord.CompletionRequest(prose(at, 300), max_tokens=600, namespace=namespace) for at in range(3)
    ]
    backend = ScriptedBackend(memory=kind)
    async with killcord.open_engine(backend, kv_tokens=1200) as engine:
        together = await collect(engine.group(requests))
        status = engine.status()
        assert status.totals.pauses > 0 and backend.computed_tokens < 3 * 900 + 20 * status.totals.pauses
        assert (status.cache.ram_bytes == 0) == (namespace is None)
    async with killcord.open_engine(ScriptedBackend(memory=kind)) as engine:
        assert [one.text for one in together] == [one.text for one in await collect(engine.group(requests))]


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
async def test_restored_conversations_share_their_system_prompt_in_the_pool_and_on_the_disk(kind, tmp_path):
    system = prose("long", 4000)
    async with probing(ScriptedBackend(memory=kind), cache_dir=tmp_path) as probe:
        conversations = [await first_turn(probe, name, system, 100) for name in range(6)]
    assert len(files(tmp_path)) < 4000 / 256 + 6 * 6
    async with probing(ScriptedBackend(memory=kind), cache_dir=tmp_path) as probe:
        requests = [killcord.ChatRequest(messages, max_tokens=5) for messages in conversations]
        assert all(one.usage.cached_tokens > 4100 for one in await collect(probe.engine.group(requests)))
        assert probe.engine.status().cache.cached_tokens < 4000 + 6 * 450


@pytest.mark.parametrize("kind", ["attention", "window", "recurrent", "unforkable"])
async def test_fifty_conversations_of_ten_times_the_pool_keep_within_both_limits(kind, tmp_path):
    limits = {"checkpoint_bytes": 40_000, "cache_dir": tmp_path, "cache_dir_bytes": 60 * 2**16}
    async with probing(ScriptedBackend(memory=kind), kv_tokens=2000, **limits) as probe:
        for name in range(50):
            conversation = await first_turn(probe, name, "Be brief.", 400)
            cache = probe.engine.status().cache
            assert cache.ram_bytes + cache.checkpoint_bytes <= 40_000
            assert len(files(tmp_path)) <= 60 and cache.disk_bytes <= 60 * 2**16
        assert (await probe.checked(conversation)).usage.cached_tokens > 400


async def test_a_block_is_used_only_by_the_same_weights_layout_and_namespace(tiny_model, tmp_path):
    async def cached(path, namespace="", owner="", **settings):
        async with killcord.open_engine(path, cache_dir=tmp_path / "cache", threads=1, **settings) as engine:
            request = killcord.CompletionRequest(SYSTEM, max_tokens=1, namespace=namespace)
            return (await collect(engine.generate(request, owner=owner))).usage.cached_tokens

    original, other = tiny_model("tiny-llama"), tmp_path / "other.gguf"
    data = bytearray(original.read_bytes())
    data[-100] ^= 1
    other.write_bytes(data)
    os.utime(other, ns=(0, original.stat().st_mtime_ns))
    assert await cached(original) == 0
    assert [await cached(other), await cached(original, kv_type="f32")] == [0, 0]
    assert [await cached(original, "a"), await cached(original, owner="a")] == [0, 0]
    before = files(tmp_path / "cache")
    assert [await cached(original, None), await cached(original)] == [0, 599]
    assert files(tmp_path / "cache") == before


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
async def test_damage_anywhere_in_a_file_costs_a_miss_and_other_files_are_left_alone(kind, tmp_path):
    chance, mine = random.Random(0), tmp_path / "notes.kv"
    mine.write_text("mine")
    async with probing(ScriptedBackend(memory=kind), cache_dir=tmp_path) as probe:
        conversation = await first_turn(probe, "a")
    whole = {path: path.read_bytes() for path in files(tmp_path) if path != mine}
    misses = 0
    for _ in range(40):
        path, other = chance.sample(sorted(whole), 2)
        at = chance.choice([chance.randrange(80), chance.randrange(len(whole[path]))])
        flipped = (
            whole[path][:at] + bytes([whole[path][at] ^ 1 << chance.randrange(8)]) + whole[path][at + 1 :]
        )
        for stale in set(files(tmp_path)) - {mine}:
            stale.unlink()
        for name, data in (whole | {path: chance.choice([flipped, whole[path][:at], whole[other]])}).items():
            name.write_bytes(data)
        async with probing(ScriptedBackend(memory=kind), cache_dir=tmp_path) as probe:
            result = await probe.checked(conversation)
            misses += result.usage.prompt_tokens - result.usage.cached_tokens > 31
    assert misses > 20 and mine.read_text() == "mine"


async def test_a_full_disk_costs_a_warning_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with probing(ScriptedBackend(), cache_dir=tmp_path, kv_tokens=2048) as probe:
        monkeypatch.setattr(disk.DiskTier, "_head", full)
        conversations = [await first_turn(probe, name) for name in range(4)]
        assert (await probe.checked(conversations[0])).cache.tier == "ram"
    assert caplog.text.count("No space left") == 1 and not list(tmp_path.iterdir())


async def test_a_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    backend = ScriptedBackend()
    with pytest.raises(killcord.InvalidSettings, match=r"cache_dir .* cannot be used"):
        await collect(killcord.open_engine(backend, cache_dir=tmp_path / "file"))
    assert backend.closed


async def test_two_engines_on_one_folder_delete_each_others_files_and_stay_right(tmp_path):
    settings = {
        "cache_dir": tmp_path,
        "cache_dir_bytes": 16 * 2**16,
        "kv_tokens": 2048,
        "checkpoint_bytes": 9000,
    }
    async with probing(ScriptedBackend(), **settings) as one, probing(ScriptedBackend(), **settings) as other:
        conversations = [await first_turn(probe, name) for name in range(5) for probe in (one, other)]
        for conversation in conversations:
            await one.checked(conversation)
            await other.checked(conversation)


@asynccontextmanager
async def with_a_long_conversation_on_disk(folder, backend):
    async with killcord.open_engine(ScriptedBackend(), cache_dir=folder) as engine:
        await collect(engine.complete(prose("long", 20_000), max_tokens=1))
    async with killcord.open_engine(backend, cache_dir=folder) as engine:
        yield engine


async def test_a_slow_disk_holds_up_no_other_request_and_a_hang_up_stops_the_reading(tmp_path, monkeypatch):
    def checked(*arguments, checked=disk.DiskTier._checked):
        reads.append(opened.wait(60))
        return checked(*arguments)

    reads, opened = [], threading.Event()
    monkeypatch.setattr(disk.DiskTier, "_checked", checked)
    async with with_a_long_conversation_on_disk(tmp_path, ScriptedBackend()) as engine:
        async with engine.complete(prose("long", 20_000)):
            await collect(engine.chat(user("Hi"), max_tokens=20))
            assert load(engine) == (0, 1)
        opened.set()
        await collect(engine.chat(user("Hi"), max_tokens=20))
    assert 0 < len(reads) < 10


async def test_a_stream_goes_on_during_a_restore_and_a_hang_up_stops_that(tmp_path):
    class SlowCopies(ScriptedBackend):
        def import_cells(self, *arguments):
            imports.append(len(self.steps))
            threading.Event().wait(0.02)
            super().import_cells(*arguments)

    imports = []
    async with with_a_long_conversation_on_disk(tmp_path, SlowCopies(step_seconds=0.002)) as engine:
        async with engine.chat(user("Hi")), engine.complete(prose("long", 20_000)):
            await until(lambda: len(set(imports)) >= 3)
        assert len(imports) < 20_000 / 256 / 2 and load(engine) == (0, 0)


async def test_what_is_quicker_to_compute_is_not_restored(tmp_path):
    class Bulky(ScriptedBackend):
        def export_cells(self, *arguments):
            threading.Event().wait(0.05)
            return super().export_cells(*arguments)

    async with probing(Bulky(), kv_tokens=2048) as probe:
        conversations = [await first_turn(probe, name) for name in range(4)]
        result = await probe.checked(conversations[0])
        assert result.cache.tier != "ram" and probe.engine.status().cache.ram_bytes > 0


async def test_the_log_the_status_and_the_metrics_name_the_tier(tmp_path, caplog):
    caplog.set_level(logging.INFO, "killcord.request")
    async with serving(ScriptedBackend(), cache_dir=tmp_path, kv_tokens=1000) as server:
        for name in "aaba":
            await server.chat(messages=user(prose(name, 900)), max_tokens=1)
        await server.http.post("/models/unload")
        await server.chat(messages=user(prose("b", 900)), max_tokens=1)
        status, metrics = await server.status(), (await server.http.get("/metrics")).text
    tiers = [message.split("tier=")[1] for message in caplog.messages if "tier=" in message]
    assert (tiers[:2], tiers[3:]) == (["-", "pool"], ["ram", "disk"])
    assert (
        min(status["totals"]["ram_tokens"], status["totals"]["disk_tokens"], status["cache"]["disk_bytes"])
        > 600
    )
    assert f'killcord_disk_tokens_total{{model="scripted"}} {status["totals"]["disk_tokens"]}.0' in metrics


def test_a_kill_in_the_middle_of_a_write_leaves_a_folder_that_serves(tmp_path):
    assert sum(kill_while_writing(tmp_path, seed) for seed in range(4)) > 1500


async def test_a_conversation_keeps_about_one_state_a_turn_and_an_old_turn_can_be_retried(tmp_path):
    history = [SYSTEM]
    for turn in range(12):
        async with probing(ScriptedBackend(memory="recurrent"), cache_dir=tmp_path) as probe:
            for question in (prose(turn, 40), prose(-turn, 40), prose(turn + 99, 40)):
                history += [question, (await probe.ask(turns(*history, question))).text]
                await until(lambda: not probe.engine._runtime.worker._scheduler.cache.has_unsaved)
    async with probing(ScriptedBackend(memory="recurrent"), cache_dir=tmp_path) as probe:
        states = [
            block
            for block in probe.engine._runtime.worker._scheduler.cache.store.by_key.values()
            if block.is_state
        ]
        assert len(states) <= 36 + 2 * 12  # Those that a restart finds are all kept.
        retry = await probe.checked(turns(*history[:20]))
        assert retry.usage.prompt_tokens - retry.usage.cached_tokens < 70


class SlowExports(ScriptedBackend):
    exports = 0

    def export_cells(self, *arguments):
        self.exports += 1
        threading.Event().wait(0.03)
        return super().export_cells(*arguments)


async def test_a_conversation_that_fits_no_tier_is_copied_only_once(tmp_path):
    backend = SlowExports()
    limits = {"checkpoint_bytes": 3000, "cache_dir": tmp_path, "cache_dir_bytes": 3 * 2**16}
    async with killcord.open_engine(backend, **limits) as engine:
        await collect(engine.complete(prose("long", 3000), max_tokens=1))
        await until(lambda: not engine._runtime.worker._scheduler.cache.has_unsaved)
    assert backend.exports == 12


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
async def test_a_long_conversation_that_loses_its_id_beside_a_stream_was_copied_ahead(kind):
    backend = SlowExports(memory=kind, sequence_ids=5, token_seconds=0.0002)
    async with killcord.open_engine(backend, slots=2, checkpoint_bytes=200_000) as engine:
        await collect(engine.complete(prose("long", 3000), max_tokens=1))
        async with engine.complete("go", max_tokens=30_000):
            for number in range(40):
                await collect(engine.complete(prose(number, 40), max_tokens=10))
        result = await collect(engine.complete(prose("long", 3000) + "?", max_tokens=1))
    assert (result.usage.cached_tokens, result.cache.tier) == (3000, "ram")


async def test_a_burst_after_a_restart_finds_every_conversation_though_ram_holds_two(tmp_path):
    requests = [killcord.CompletionRequest(prose(number, 1500), max_tokens=1) for number in range(8)]
    async with killcord.open_engine(ScriptedBackend(), cache_dir=tmp_path) as engine:
        await collect(engine.group(requests))

    async def ask(request):
        assert (await collect(engine.generate(request))).usage.cached_tokens == 1499

    backend = ScriptedBackend(token_seconds=0.001)
    async with (
        killcord.open_engine(backend, cache_dir=tmp_path, slots=1, checkpoint_bytes=13_000) as engine,
        trio.open_nursery() as nursery,
    ):
        for request in requests:
            nursery.start_soon(ask, request)


async def test_a_block_that_the_backend_refuses_fails_nobody(tmp_path):
    class Refusing(ScriptedBackend):
        def import_cells(self, *arguments):
            raise NotRestored("no")

    async with with_a_long_conversation_on_disk(tmp_path, Refusing(step_seconds=0.001)) as engine:
        async with engine.chat(user("Hi"), max_tokens=300) as beside:
            await collect(engine.complete(prose("long", 2000), max_tokens=1))
            text = (await beside.collect()).text
        assert text == (await collect(engine.chat(user("Hi"), max_tokens=300))).text


async def test_a_failed_step_does_not_cost_what_is_on_the_disk(tmp_path):
    backend = ScriptedBackend(memory="recurrent")
    async with probing(backend, cache_dir=tmp_path) as probe:
        conversation = await first_turn(probe, "a")
    async with probing(backend, cache_dir=tmp_path) as probe:
        backend.before_step = lambda step: 1 / 0
        with pytest.raises(killcord.GenerationFailed):
            await probe.ask(user("Hi"))
        backend.before_step = None
        assert (await probe.checked(conversation)).cache.tier == "disk"


async def test_files_that_were_deleted_meanwhile_are_written_again(tmp_path):
    async with probing(ScriptedBackend(), cache_dir=tmp_path) as probe:
        await first_turn(probe, "a")
        await until(lambda: len(files(tmp_path)) == 6)
        for path in files(tmp_path):
            path.unlink()
        await first_turn(probe, "b")
        await until(lambda: len(files(tmp_path)) == 4)
        conversation = await first_turn(probe, "c")
    async with probing(ScriptedBackend(), cache_dir=tmp_path) as probe:
        assert (await probe.checked(conversation)).usage.cached_tokens > 1300
