"""A loaded model and its llama.cpp context, as a `Backend`."""

import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import llama_cpp
import numpy as np

from killcord.backend.llama.batch import Batch, view_rows
from killcord.backend.llama.files import ModelFiles
from killcord.backend.llama.kernels import Kernels
from killcord.backend.llama.shortlists import DeviceTopK, read_shortlists
from killcord.backend.llama.threads import ThreadGovernor
from killcord.backend.llama.tokenizer import LlamaTokenizer
from killcord.backend.protocol import (
    SHORTLIST,
    BackendInfo,
    Chunk,
    Inquiry,
    Logits,
    NotRestored,
    Proposal,
    Rows,
    StepInterrupted,
)
from killcord.values.errors import EngineUnavailable

_ABORTED = 2
_FATAL = {-2: "ran out of memory", -3: "failed to compute a batch"}
_WHOLE = 0
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class LlamaBackend:
    def __init__(
        self,
        context: llama_cpp.llama_context_p,
        tokenizer: LlamaTokenizer,
        info: BackendInfo,
        top_k: DeviceTopK,
        governor: ThreadGovernor | None,
        kernels: Kernels | None,
        files: ModelFiles,
        layout: str,
        resources: ExitStack,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self._context = context
        self._top_k = top_k
        self._governor = governor
        self._kernels = kernels
        self._threads = llama_cpp.llama_n_threads(context)
        self._files = files
        self._resources = resources
        self._memory = llama_cpp.llama_get_memory(context)
        ids = llama_cpp.llama_n_seq_max(context)
        self._most_outputs = max(ids, info.drafts.batch if info.drafts else 0)
        self._scratch = ids - 1  # an id that is empty between calls, or has only a filler or a mark
        self._layout = layout
        self._least_state = b""
        self._marks: dict[int, bytes] = {}  # those that are not kept in their ids
        self._rolled_back = set[int]()  # llama.cpp has yet to move their states back
        self._batch = Batch(context)
        resources.callback(self._batch.close)
        # llama.cpp asks whether to abort after every graph node, so a Python callback would take the
        # GIL thousands of times a second. `strlen` of this buffer gives the same answer from C.
        self._interrupt = ctypes.create_string_buffer(2)
        self._libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
        asks = ctypes.cast(self._libc.strlen, llama_cpp.ggml_abort_callback)
        llama_cpp.llama_set_abort_callback(context, asks, ctypes.cast(self._interrupt, ctypes.c_void_p))

    def step(self, chunks: Sequence[Chunk], states: Logits | None = None) -> Logits:
        self._top_k.detach(self._context)
        shape = (self._compute(chunks, states), self.tokenizer.size)
        if not shape[0]:
            return np.empty(shape, np.float32)
        return view_rows(llama_cpp.llama_get_logits(self._context), shape, np.float32)

    def shortlist(self, chunks: Sequence[Chunk]) -> Rows:
        self._top_k.attach(self._context)
        if not (outputs := self._compute(chunks)):
            return Rows(np.empty((0, SHORTLIST), np.float32))
        return read_shortlists(self._context, outputs, self.tokenizer.size)

    def beside(
        self, context: llama_cpp.llama_context_p, files: ModelFiles, resources: ExitStack
    ) -> "LlamaBackend":
        """For the context of this model's MTP head, whose memory is plain attention."""
        info = replace(self.info, needs_checkpoints=False, window=0, interruptible=False, drafts=None)
        kernels = self._kernels if files is self._files else None
        return LlamaBackend(
            context,
            self.tokenizer,
            info,
            DeviceTopK(),
            self._governor,
            kernels,
            files,
            self._layout,
            resources,
        )

    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]:
        raise RuntimeError("this model has no proposer")

    @property
    def state_width(self) -> int:
        return int(llama_cpp.llama_model_n_embd_out(llama_cpp.llama_get_model(self._context)))

    def keep_hidden_states(self, *, of_all_tokens: bool) -> None:
        llama_cpp.llama_set_embeddings_nextn(self._context, True, not of_all_tokens)

    def hidden_states(self, count: int) -> Logits:
        """Of the last step."""
        rows = llama_cpp.llama_get_embeddings_nextn(self._context)
        return view_rows(rows, (count, self.state_width), np.float32).copy()

    def fork(self, source: int, target: int, length: int, state: bytes | None) -> None:
        # With one KV stream for all sequences, copying only tags the cells.
        if not self.info.needs_checkpoints:
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)
            return
        # The order matters. A copy brings the source's present state along whatever its range, and
        # the tail can be cut off only once that state has been replaced by an earlier one.
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        try:
            self.restore(target, state or self._least_state)
        except NotRestored as error:  # It is this context's own, so it would be refused every time.
            raise RuntimeError(error) from None
        self._remove(target, length)

    def save(self, sequence_id: int) -> bytes:
        return self._get(sequence_id, _PARTIAL if self.info.can_fork else _WHOLE)

    def restore(self, sequence_id: int, state: bytes) -> None:
        self._set(sequence_id, state, _PARTIAL if self.info.can_fork else _WHOLE)

    def export_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        """llama.cpp copies only whole sequences, so these cells are made one. They are tagged, not moved."""
        no_state = self.save(self._scratch) if self.info.needs_checkpoints else None
        llama_cpp.llama_memory_seq_cp(self._memory, sequence_id, self._scratch, start, end)
        if no_state:
            self.restore(self._scratch, no_state)
        cells = self._get(self._scratch, _WHOLE)
        self.forget(self._scratch)
        return cells

    def import_cells(self, sequence_id: int, cells: bytes, end: int) -> None:
        self._set(self._scratch, cells, _WHOLE)
        llama_cpp.llama_memory_seq_cp(self._memory, self._scratch, sequence_id, 0, end)
        self.forget(self._scratch)

    def identity(self) -> bytes:
        return f"{llama_cpp.__version__} {self._layout}".encode() + self._files.fingerprint()

    def cut(self, sequence_id: int, length: int) -> None:
        self._remove(sequence_id, length)
        self._rolled_back.add(sequence_id)

    def rewind(self, sequence_id: int, length: int, mark: int) -> None:
        if state := self._marks.get(mark):
            self._set(sequence_id, state, _PARTIAL)
            self._remove(sequence_id, length)
        else:
            self._remove(sequence_id, 0)
            llama_cpp.llama_memory_seq_cp(self._memory, mark, sequence_id, -1, -1)

    def forget(self, sequence_id: int) -> None:
        self._remove(sequence_id, 0)
        self._marks.pop(sequence_id, None)
        self._rolled_back.discard(sequence_id)

    def clear(self) -> None:
        self._marks.clear()
        self._rolled_back.clear()
        llama_cpp.llama_memory_clear(self._memory, True)

    def set_interrupt(self, interrupt: bool) -> None:
        self._interrupt[0] = b"\1" if interrupt else b"\0"

    def close(self) -> None:
        self._resources.close()
        if hasattr(self._libc, "malloc_trim"):  # glibc keeps freed memory from the system until asked
            self._libc.malloc_trim(0)

    def _remove(self, sequence_id: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence_id, length, -1):
            raise RuntimeError(f"llama.cpp could not cut sequence {sequence_id} to {length} tokens")

    def _mark(self, sequence_id: int, mark: int) -> None:
        """Sharing a state copies nothing, since a step writes the next one elsewhere.

        But a shared window cannot reuse its old cells, and an id that shares a state misses its rollback.
        """
        if self.info.window or not self.info.can_fork or sequence_id in self._rolled_back:
            self._marks[mark] = self._get(sequence_id, _PARTIAL)
        else:
            llama_cpp.llama_memory_seq_cp(self._memory, sequence_id, mark, -1, -1)

    def _get(self, sequence_id: int, flags: int) -> bytes:
        size = llama_cpp.llama_state_seq_get_size_ext(self._context, sequence_id, flags)
        data = bytes(size)  # filled in place, before anyone else has it
        if (
            llama_cpp.llama_state_seq_get_data_ext(self._context, _pointer(data), size, sequence_id, flags)
            != size
        ):
            raise RuntimeError(f"llama.cpp could not save sequence {sequence_id}")
        return data

    def _set(self, sequence_id: int, data: bytes, flags: int) -> None:
        self._make_least_state()
        if not llama_cpp.llama_state_seq_set_data_ext(
            self._context, _pointer(data), len(data), sequence_id, flags
        ):
            raise NotRestored(f"llama.cpp could not restore sequence {sequence_id}")

    def _compute(self, chunks: Sequence[Chunk], states: Logits | None = None) -> int:
        """Returns the number of outputs."""
        self._make_least_state()
        outputs = sum(chunk.outputs for chunk in chunks)
        if outputs > self._most_outputs:  # llama.cpp would abort the process
            raise ValueError(f"a batch has at most {self._most_outputs} outputs")
        for chunk in chunks:
            if chunk.mark is not None:
                self._mark(chunk.sequence_id, chunk.mark)
            self._rolled_back.discard(chunk.sequence_id)
        self._decode(chunks, states=states)
        if not outputs:
            llama_cpp.llama_synchronize(self._context)  # or a GPU step would seem to take no time
        return outputs

    def _decode(
        self, chunks: Sequence[Chunk], all_outputs: bool = False, states: Logits | None = None
    ) -> None:
        if self._governor and (threads := self._governor.threads_for_step(time.monotonic())) != self._threads:
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            self._threads = threads
        began = time.thread_time()
        with self._files.unchanged():
            tokens = self._batch.fill(chunks, all_outputs, states)
            if self._kernels:
                self._kernels.choose(tokens, self._threads)
            code = llama_cpp.llama_process(
                self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch.handle
            )
        if self._governor:
            ended = time.thread_time()  # The other compute threads work about as long, but only in the step.
            own = ended - self._governor.worker_seconds + (self._threads - 1) * (ended - began)
            self._governor.step_ended(time.monotonic(), own)
            self._governor.worker_seconds = ended
        if code == _ABORTED:
            raise StepInterrupted
        if code in _FATAL:  # After one, Metal fails every later batch too.
            raise EngineUnavailable(f"the device {_FATAL[code]}, so the model must be loaded again")
        if code != 0:
            raise RuntimeError(f"llama_process returned {code}")

    def _make_least_state(self) -> None:
        """The state after one token. Restoring it frees a window, which restoring an empty state does not.

        Not made at load, because a second thread that computes would leave OpenMP with an idle team.
        """
        if self.info.needs_checkpoints and not self._least_state:
            self._decode([Chunk(0, 0, np.zeros(1, np.int32), 0, 1)])
            self._least_state = self.save(0)
            self.forget(0)


class LlamaEmbedder(LlamaBackend):
    def step(self, chunks: Sequence[Chunk], states: Logits | None = None) -> Logits:
        """Each chunk is a whole input. Returns the pooled vector of each."""
        assert self.info.embedding
        self._decode(chunks, all_outputs=True)
        shape = (self.info.embedding.dimensions,)
        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, chunk.sequence_id) for chunk in chunks)
        return np.stack([np.ctypeslib.as_array(vector, shape) for vector in pooled])


def _pointer(data: bytes) -> Any:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))
