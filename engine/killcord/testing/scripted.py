"""A backend that says what it is told to, takes as long as it is told to, and checks how it is used."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from killcord.backend.protocol import (
    SHORTLIST,
    BackendInfo,
    Chunk,
    DraftTraits,
    Embedding,
    Inquiry,
    Logits,
    Proposal,
    Rows,
    StepInterrupted,
)
from killcord.testing.memory import ROLLBACK, WINDOW, MemoryKind, ScriptedMemory
from killcord.testing.vocabulary import CHATML, ScriptedTokenizer
from killcord.values.observer import Report
from killcord.values.settings import AGENT_TOKENS, DEFAULT_SLOTS, MAX_SEQUENCES, Settings

Script = str | Sequence[str | bytes]

_MARKS = 2
_BABBLE = b"abcdefghijklmnopqrstuvwxyz      "
# Far enough apart that no temperature in use strays from the script, close enough for a logit bias to win.
_SCRIPTED, _RUNNER_UP, _UNLIKELY = 0, -40, -80


@dataclass(frozen=True, slots=True)
class Step:
    """One batch: how many tokens of each sequence it computed."""

    sizes: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return sum(self.sizes)


class ScriptedBackend:
    """`reply` is a string (a token for each byte), a list of pieces (a token each), or a function from
    the prompt's text to either. With none, the model babbles without end, and each token is a hash of all
    that its sequence holds, so that any mix-up of memory shows in the text.

    With `dimensions` it is an embedding model instead, whose vectors are hashes of its inputs.

    `before_step` runs on the worker thread: raise in it for a failure, block in it for a hang.
    """

    def __init__(
        self,
        reply: Script | Callable[[str], Script] | None = None,
        *,
        memory: MemoryKind = "attention",
        sequence_ids: int = MAX_SEQUENCES,
        step_seconds: float = 0.0,
        token_seconds: float = 0.0,
        before_step: Callable[[Step], None] | None = None,
        interruptible: bool = False,
        drafts: bool = False,
        trained_ctx: int = AGENT_TOKENS,
        chat_template: str | None = CHATML,
        adds_bos: bool = False,
        dimensions: int | None = None,
        sampling: Mapping[str, float] | None = None,
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
        self.reply = reply
        self.step_seconds = step_seconds
        self.token_seconds = token_seconds
        self.before_step = before_step
        self.tokenizer = ScriptedTokenizer(adds_bos)
        self.steps = deque[Step](maxlen=1000)
        self.prompts = deque[list[int]](maxlen=100)
        self.computed_tokens = 0
        self.closed = False
        self._interruptible = interruptible and memory == "attention"
        self._drafts = drafts
        self._trained_ctx = trained_ctx
        self._chat_template = chat_template
        self._interrupt = threading.Event()
        self._embedding = Embedding(dimensions, (), ()) if dimensions else None
        self._sampling = dict(sampling or {})
        self._suppressed_tokens = tuple(suppressed_tokens)
        self._kind = memory
        self._sequence_ids = sequence_ids
        self._scripts: dict[int, list[int]] = {}

    def load(self, settings: Settings, report: Report) -> Self:
        self.closed = False
        if self.reply is not None and not callable(self.reply):
            self._tokens(self.reply)  # so that a grammar knows its pieces
        slots = settings.slots or DEFAULT_SLOTS
        ids = max(self._sequence_ids, slots + 1)
        rollback = None if self._kind in ("attention", "window") else ROLLBACK
        traits = DraftTraits(64, 0.25, rollback=rollback, mark_ids=range(ids, ids + _MARKS))
        self.info = BackendInfo(
            name="scripted",
            description="a scripted model",
            trained_ctx=512 if self._embedding else self._trained_ctx,
            kv_tokens=settings.kv_tokens or max(AGENT_TOKENS, settings.ctx or 0),
            max_batch=512,
            slots=slots,
            sequence_ids=ids,
            can_fork=not self._embedding and self._kind != "unforkable",
            can_export=not self._embedding,
            interruptible=self._interruptible,
            drafts=traits if self._drafts else None,
            needs_checkpoints=self._kind != "attention",
            window=WINDOW if self._kind == "window" else 0,
            spare_bytes=2**30,
            chat_template=self._chat_template,
            guessed_token_seconds=max(self.token_seconds, 1e-5),
            embedding=self._embedding,
            shortlists=bool(settings.device_sampling) and not self._embedding,
            sampling=self._sampling,
            suppressed_tokens=self._suppressed_tokens,
        )
        self.memory = ScriptedMemory(self._kind, self.info.kv_tokens, ids + _MARKS * self._drafts)
        return self

    @property
    def cells_used(self) -> int:
        return self.memory.cells_used

    def step(self, chunks: Sequence[Chunk]) -> Logits:
        step = Step(tuple(len(chunk.tokens) for chunk in chunks))
        if step.tokens > self.info.max_batch:
            raise ValueError(f"a batch holds at most {self.info.max_batch} tokens")
        if not all(0 <= chunk.tokens.min() <= chunk.tokens.max() < self.tokenizer.size for chunk in chunks):
            raise RuntimeError("a token id is out of range")
        self.memory.check({chunk.sequence_id: (chunk.start, len(chunk.tokens)) for chunk in chunks})
        self.steps.append(step)
        if self.before_step:
            self.before_step(step)
        if self._interrupt.wait(self.step_seconds + self.token_seconds * step.tokens):
            raise StepInterrupted
        self.computed_tokens += step.tokens
        for chunk in chunks:
            if chunk.mark is not None:
                self.memory.mark(chunk.sequence_id, chunk.mark)
        self.memory.append({chunk.sequence_id: chunk.tokens for chunk in chunks})

        if self._embedding:
            seeds = (list(self.memory.digest(chunk.sequence_id)) for chunk in chunks)
            size = self._embedding.dimensions
            return np.stack([np.random.default_rng(seed).standard_normal(size, np.float32) for seed in seeds])

        wanted = [(c, c.start + len(c.tokens) - back) for c in chunks for back in reversed(range(c.outputs))]
        logits = np.full((len(wanted), self.tokenizer.size), _UNLIKELY, np.float32)
        for row, (chunk, length) in zip(logits, wanted, strict=True):
            digest = self.memory.digest(chunk.sequence_id, length)
            row[-4:] -= np.frombuffer(digest, np.uint8)[:4]  # for tests that compare logits
            babble = _BABBLE[digest[4] % len(_BABBLE)]
            row[babble] = _RUNNER_UP
            scripted = self._next_scripted(chunk, length)
            row[babble if scripted is None else scripted] = _SCRIPTED
        return logits

    def shortlist(self, chunks: Sequence[Chunk]) -> Rows:
        if any(chunk.outputs > 1 for chunk in chunks):
            raise RuntimeError("a chunk has more than one output")
        logits = self.step(chunks)
        tokens = logits.argpartition(-SHORTLIST)[:, -SHORTLIST:].astype(np.int32)
        return Rows(np.take_along_axis(logits, tokens, 1), tokens)

    def cut(self, sequence_id: int, length: int) -> None:
        self.memory.cut(sequence_id, length)

    def rewind(self, sequence_id: int, length: int, mark: int) -> None:
        self.memory.rewind(sequence_id, length, mark)

    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]:
        raise RuntimeError("this model has no proposer")

    def fork(self, source: int, target: int, length: int, state: bytes | None) -> None:
        self.memory.fork(source, target, length, state)

    def save(self, sequence_id: int) -> bytes:
        return self.memory.save(sequence_id)

    def restore(self, sequence_id: int, state: bytes) -> None:
        self.memory.restore(sequence_id, state)

    def export_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        return self.memory.export_cells(sequence_id, start, end)

    def import_cells(self, sequence_id: int, cells: bytes, end: int) -> None:
        self.memory.import_cells(sequence_id, cells, end)

    def identity(self) -> bytes:
        return f"scripted {self._kind}".encode()

    def forget(self, sequence_id: int) -> None:
        self.memory.forget(sequence_id)
        self._scripts.pop(sequence_id, None)

    def clear(self) -> None:
        for sequence_id in list(self.memory.lines):
            self.forget(sequence_id)

    def set_interrupt(self, interrupt: bool) -> None:
        if interrupt and self._interruptible:
            self._interrupt.set()
        else:
            self._interrupt.clear()

    def close(self) -> None:
        self._scripts.clear()
        self.closed = True

    def _next_scripted(self, chunk: Chunk, length: int) -> int | None:
        held = self.memory.lines[chunk.sequence_id].tokens[:length]
        position = len(held) - chunk.prompt_length
        if position == 0:
            self.prompts.append(held.tolist())
        if self.reply is None:
            return None
        if position == 0 or chunk.sequence_id not in self._scripts:
            prompt = self.tokenizer.decode(held[: chunk.prompt_length].tolist())
            self._scripts[chunk.sequence_id] = self._tokens(
                self.reply(prompt) if callable(self.reply) else self.reply
            )
        script = self._scripts[chunk.sequence_id]
        return script[position] if position < len(script) else self.tokenizer.end_token

    def _tokens(self, script: Script) -> list[int]:
        if isinstance(script, str):
            return list(script.encode())
        return [self.tokenizer.token_for(p.encode() if isinstance(p, str) else p) for p in script]
