"""Any order of submit, step, cancel, evict, pause, damage and restart, on each memory, with drafts."""

from collections import Counter, deque
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from killcord import Settings
from killcord.backend.protocol import MOST_FILLERS, Chunk
from killcord.cache.blocks import DiskNews
from killcord.cache.checkpoints import KEPT_LANDMARKS
from killcord.cache.operations import carry_out
from killcord.scheduling.scheduler import Scheduler
from killcord.testing import ScriptedBackend
from killcord.testing.memory import STATE_BYTES
from killcord.values.sequence import Prompt, Sequence
from support.drafts import Erring, WithDraftModel

POOL, SLOTS, STEP, BLOCK = 300, 3, 40, 32
# Few different turns, some of which begin alike, so that prompts share prefixes and part in mid-turn.
TURNS = st.tuples(st.integers(1, 2), st.sampled_from([3, 20, 50]), st.integers(1, 2))


def loaded(loader):
    return loader.load(Settings(slots=SLOTS, kv_tokens=POOL), None)


class SlowDisk:
    """Does what it was asked only when told to."""

    bytes_used, is_behind = 0, False

    def __init__(self):
        self.files, self.asked, self.told = {}, deque(), deque()

    def found(self):
        return [replace(block, data=None, on_disk=True, on_its_way=False) for block, _ in self.files.values()]

    def write(self, block, data):
        assert block.may_persist
        self.asked.append(lambda: self.files.update({block.key: (block, data)}))

    def read(self, block):
        self.asked.append(
            lambda: self.told.append(DiskNews(block.key, self.files.get(block.key, (0, None))[1], 1e-4))
        )

    def touch(self, blocks):
        pass

    def delete(self, block):
        self.asked.append(lambda: self.files.pop(block.key, None))

    def news(self):
        while self.told:
            yield self.told.popleft()

    def work(self, count):
        for _ in range(min(count, len(self.asked))):
            self.asked.popleft()()


class Machine(RuleBasedStateMachine):
    def __init__(self, kind, has_disk, seen):
        super().__init__()
        self.disk = SlowDisk() if has_disk else None
        self.kind = kind
        self.seen = seen
        self.uncached = loaded(ScriptedBackend(memory=kind))
        self.history = [((), ())]  # the tokens and turn starts of every request so far

    @initialize(
        ids=st.sampled_from([4, 6, 30]),
        checkpoints=st.sampled_from([0, 0.6, 2, 7, 100]),
        draft_model=st.sampled_from([None, None, "attention", "recurrent"]),
    )
    def start(self, ids, checkpoints, draft_model):
        self.sizes = ids, checkpoints, draft_model
        self.open(*self.sizes)

    def open(self, ids, checkpoints, draft_model):
        options = {"sequence_ids": ids + MOST_FILLERS, "drafts": True}
        self.scripted = loader = ScriptedBackend(memory=self.kind, **options)
        if draft_model:
            loader = WithDraftModel(loader, Erring(memory=draft_model, **options))
        self.backend = loaded(loader)
        model = replace(
            self.backend.info,
            sequence_ids=ids,
            max_batch=64,
            mixing_is_dear=True,
            filler_ids=range(ids, ids + MOST_FILLERS),
        )
        settings = Settings(
            slots=SLOTS, checkpoint_step=STEP, checkpoint_bytes=int(checkpoints * STATE_BYTES)
        )
        self.scheduler = Scheduler(model, settings, self.disk)
        self.cache, self.admission = self.scheduler.cache, self.scheduler.admission
        if self.cache.checkpoints:
            make = self.cache._checkpoint
            self.cache._checkpoint = lambda sequence, entry, landmark: (
                make(sequence, entry, landmark),
                self.check_spacing(entry),
            )

    @rule(
        data=st.data(),
        turns=st.lists(TURNS, max_size=3),
        new=st.sampled_from([1, 5, 90]),
        copies=st.integers(1, 3),
    )
    def submit(self, data, turns, new, copies):
        tokens, starts = map(list, data.draw(st.sampled_from(self.history)))
        if starts and data.draw(st.booleans()):
            tokens, starts = (
                tokens[: (cut := data.draw(st.sampled_from(starts)))],
                [s for s in starts if s < cut],
            )
        for head, length, tail in turns:
            starts.append(len(tokens))
            tokens += [head] * length + [tail] * 4
        tokens = np.array(tokens[: POOL - new] or [1], np.int32)
        starts = tuple(start for start in starts if start < len(tokens))
        hints = tuple(data.draw(st.lists(st.integers(0, len(tokens) - 1), max_size=1)))
        prompt = Prompt(tokens, max(0, len(tokens) - 3), starts, max(starts, default=0), hints)
        namespace = data.draw(st.sampled_from(["", "", "", "other", "private"]))
        options = {"repeatable": new == 5, "prediction": self.prediction(data, tokens, new)}
        for _ in range(copies):
            self.admission.add(Sequence(prompt, new, namespace, namespace == "private", **options))
        self.history.append((tokens.tolist(), starts))

    @rule(count=st.sampled_from([1, 3, 25]))
    def step(self, count):
        for _ in range(count):
            plan = self.scheduler.plan()
            carry_out(plan.operations, self.backend, self.cache.saved)
            on_disk = self.disk and self.disk.asked
            assert plan.work or plan.operations or on_disk or not self.live()
            if on_disk:
                self.disk.work(1)
            elif not (plan.work or plan.operations):
                return
            if not plan.work:
                continue
            if plan.inquiries:
                self.scheduler.take_proposals(
                    plan, self.backend.propose(list(plan.inquiries.values()), lambda: False), 1e-4
                )
            rows = iter(self.backend.step(plan.chunks))
            sampled = {
                sequence: self.sample(sequence, list(islice(rows, chunk.outputs)))
                for sequence, chunk in plan.work.items()
                if chunk.outputs
            }
            self.seen["fillers"] += bool(plan.fillers)
            self.seen["marks"] += any(chunk.mark is not None for chunk in plan.chunks)
            self.scheduler.commit(plan, 0.0005 if plan.fillers else 0.001, sampled)
            for sequence in sampled:
                if not sequence.room:
                    self.history.append((sequence.tokens.tolist(), sequence.prompt.message_starts))
                    self.scheduler.remove(sequence)

    @precondition(lambda self: self.live())
    @rule(data=st.data(), keep=st.sampled_from([True, True, False]))
    def cancel(self, data, keep):
        self.scheduler.remove(data.draw(st.sampled_from(self.live())), keep=keep)

    @precondition(lambda self: self.admission.running)
    @rule(data=st.data())
    def pause(self, data):
        self.admission.pause(data.draw(st.sampled_from(self.admission.running)))

    @rule(share=st.sampled_from([0.3, 1]))
    def evict(self, share):
        self.cache.make_room(int(share * (POOL - self.cache.status().running_tokens)))

    @precondition(lambda self: self.disk and self.disk.files)
    @rule(data=st.data(), unnoticed=st.booleans())
    def lose_a_file(self, data, unnoticed):
        del self.disk.files[key := data.draw(st.sampled_from(list(self.disk.files)))]
        self.disk.told += [] if unnoticed else [DiskNews(key)]

    @precondition(lambda self: self.disk)
    @rule(steps=st.sampled_from([0, 20, 300]))
    def crash_and_restart(self, steps):
        self.step(steps)
        self.seen.update(self.cache.counts)
        self.disk.asked.clear()
        self.disk.told.clear()
        self.open(*self.sizes)
        for tokens, _ in self.history[1:][-3:]:
            self.admission.add(Sequence(Prompt.raw(np.array(tokens[: POOL - 1], np.int32)), 1))

    def live(self):
        return self.admission.running + self.admission.waiting

    def prediction(self, data, prompt, new):
        """The start of the reply, with a few tokens wrong."""
        tokens = prompt
        for _ in range(min(new, data.draw(st.sampled_from([0, 12, 30])))):
            tokens = np.append(tokens, np.int32(self.cold_logits(tokens).argmax()))
        tokens[len(prompt) + 2 :: 9] = 0
        return tokens[len(prompt) :]

    def sample(self, sequence, rows):
        tokens = []
        while len(tokens) < len(rows) and sequence.drafted_right(tokens) == len(tokens):
            assert np.array_equal(rows[len(tokens)], self.cold_logits(sequence.with_draft(len(tokens))))
            tokens.append(int(rows[len(tokens)].argmax()))
        return tokens

    def cold_logits(self, tokens):
        self.uncached.forget(0)
        return self.uncached.step([Chunk(0, 0, tokens, True, len(tokens))])[0]

    def check_spacing(self, entry):
        """Once a checkpoint is made, an earlier request's is crowded only if it is a landmark in use."""
        along = [checkpoint for _, checkpoint in self.cache.checkpoints.along(entry, entry.held)]
        crowded = [
            b for a, b in pairwise(along) if b.position - a.position < STEP and b.owner < entry.arrival
        ]
        assert all(checkpoint.landmark for checkpoint in crowded)
        assert len(crowded) <= KEPT_LANDMARKS
        assert along[-1].position == entry.held

    @invariant()
    def cells_ids_and_bytes_add_up(self):
        while operations := self.cache.take_operations():
            carry_out(operations, self.backend, self.cache.saved)
        cache, memory = self.cache, self.scripted.memory
        holders = [*cache._running, *cache.idle.parked]
        status = cache.status()
        assert memory.cells_used == cache.ledger.used == status.running_tokens + status.cached_tokens
        assert {e.sequence_id: e.held for e in holders if e.held} == {
            i: len(x.tokens) for i, x in memory.lines.items()
        }
        assert sorted([entry.sequence_id for entry in holders] + cache.ledger.free_ids) == list(
            range(cache.model.sequence_ids)
        )
        assert cache.ledger.free_ids

        placed = [
            (node, checkpoint) for node in cache.tree.nodes() for checkpoint in node.checkpoints.values()
        ]
        assert status.checkpoint_bytes == sum(len(checkpoint.state) for _, checkpoint in placed)
        assert status.ram_bytes == sum(len(block.data or b"") for block in cache.store.by_key.values())
        assert status.checkpoint_bytes + status.ram_bytes <= cache.budget
        if not any(sequence.is_private for sequence in self.live()):
            assert all(block.may_persist for block in cache.store.by_key.values())
        for node, checkpoint in placed:
            assert node.start < checkpoint.position <= node.end
            assert any(entry.held >= checkpoint.position for entry in node.entries)
        for entry in cache.idle.parked if cache.checkpoints else ():
            assert cache.checkpoints.latest(entry, entry.held).position == entry.held

    @invariant()
    def the_tree_is_a_radix_tree_of_what_the_backend_holds(self):
        for node in self.cache.tree.nodes():
            assert node.children or node.entries
            assert not node.parent or [len(child.entries) for child in node.children.values()] != [
                len(node.entries)
            ]
        for entry in self.cache.idle.parked:
            tokens = np.concatenate([node.tokens for node in self.cache.tree.path(entry)])
            assert np.array_equal(tokens[: entry.held], self.scripted.memory.lines[entry.sequence_id].tokens)

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.step(5000)
            assert not self.live()
            self.seen.update(self.cache.counts)


@pytest.mark.parametrize("has_disk", [False, True])
@pytest.mark.parametrize("kind", ["attention", "window", "recurrent", "unforkable"])
def test_output_equals_an_uncached_run_and_the_books_add_up(kind, has_disk, monkeypatch):
    monkeypatch.setattr("killcord.scheduling.tuning.MOST_FOREIGN_CELLS", POOL // 5)
    for module in ("blocks", "tiers", "prefixes"):
        monkeypatch.setattr(f"killcord.cache.{module}.BLOCK", BLOCK)
    least = {"cached_tokens": 1000, "pauses": 10, "fillers": 10, "history_accepted": 0}
    least |= {
        "prediction_accepted": 10,
        "model_accepted": 10,
        "disk_tokens" if has_disk else "ram_tokens": 200,
    }
    for name in ("checkpoints_restored", "checkpoints_evicted", "marks"):
        least |= {name: 10} if kind in ("recurrent", "unforkable" if name == "marks" else "window") else {}
    # Hypothesis draws on the constants in our source, so any edit changes what one round reaches.
    seen, rounds = Counter(), 0
    while missed := [name for name, count in least.items() if seen[name] <= count]:
        rounds += 1
        assert rounds <= 8, missed
        run_state_machine_as_test(
            seed(rounds)(lambda: Machine(kind, has_disk, seen)),
            # Shrinking a failure would outlast the test's time.
            settings=settings(max_examples=60, stateful_step_count=40, phases=["generate"]),
        )
    assert all(seen[f"{source}_drafted"] > seen[f"{source}_accepted"] for source in ("prediction", "model"))
    assert all(name in least for name in ("checkpoints_restored", "marks") if seen[name])
