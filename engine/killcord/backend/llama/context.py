"""A loaded model and its llama.cpp context, as a `Backend`."""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import llama_cpp
import numpy as np

from killcord.backend.llama.batch import Batch
from killcord.backend.llama.tokenizer import LlamaTokenizer
from killcord.backend.protocol import BackendInfo, Chunk, Logits, StepInterrupted

_ABORTED = 2


class LlamaBackend:
    def __init__(
        self,
        context: llama_cpp.llama_context_p,
        tokenizer: LlamaTokenizer,
        info: BackendInfo,
        resources: ExitStack,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self._context = context
        self._resources = resources
        self._memory = llama_cpp.llama_get_memory(context)
        self._batch = Batch(info.max_batch)
        # llama.cpp asks whether to abort after every graph node, so a Python callback would take the
        # GIL thousands of times a second. `strlen` of this buffer gives the same answer from C.
        self._interrupt = ctypes.create_string_buffer(2)
        libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
        asks = ctypes.cast(libc.strlen, llama_cpp.ggml_abort_callback)
        llama_cpp.llama_set_abort_callback(context, asks, ctypes.cast(self._interrupt, ctypes.c_void_p))

    def step(self, chunks: Sequence[Chunk]) -> Logits:
        code = llama_cpp.llama_decode(self._context, self._batch.fill(chunks))
        if code == _ABORTED:
            raise StepInterrupted
        if code != 0:
            raise RuntimeError(f"llama_decode returned {code}")
        shape = (sum(chunk.wants_logits for chunk in chunks), self.tokenizer.size)
        if not shape[0]:
            llama_cpp.llama_synchronize(self._context)  # or a GPU step would seem to take no time
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def forget(self, sequence_id: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence_id, -1, -1):
            raise RuntimeError(f"llama.cpp could not empty sequence {sequence_id}")

    def set_interrupt(self, interrupt: bool) -> None:
        self._interrupt[0] = b"\1" if interrupt else b"\0"

    def close(self) -> None:
        self._resources.close()
