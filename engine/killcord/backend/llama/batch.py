"""llama.cpp's input and output buffers as numpy arrays, so that a chunk costs a few slices."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeVar

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from killcord.backend.protocol import Chunk, Logits


class Batch:
    def __init__(self, capacity: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._sequence_ids = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._offsets = np.arange(capacity, dtype=np.int32)
        # llama.cpp wants a list of sequences for each token: every one points at its single id.
        self._ones = np.ones(capacity, np.int32)
        self._id_pointers = np.arange(capacity, dtype=np.uintp) * 4 + self._sequence_ids.ctypes.data
        int32s = ctypes.POINTER(ctypes.c_int32)
        self._batch = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int32s),
            pos=self._positions.ctypes.data_as(int32s),
            n_seq_id=self._ones.ctypes.data_as(int32s),
            seq_id=self._id_pointers.ctypes.data_as(ctypes.POINTER(int32s)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(
        self, chunks: Sequence[Chunk], all_outputs: bool = False, states: Logits | None = None
    ) -> llama_cpp.llama_batch:
        """More tokens than the capacity is a ValueError here, where llama.cpp would abort the process.

        An MTP head takes a row of `states` with each token.
        """
        if states is not None:
            rows: Any = states.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            self._batch.embd = rows
        self._outputs.fill(all_outputs)
        end = 0
        for chunk in chunks:
            begin, end = end, end + len(chunk.tokens)
            if end > len(self._tokens):
                raise ValueError(f"a batch holds at most {len(self._tokens)} tokens")
            self._tokens[begin:end] = chunk.tokens
            self._positions[begin:end] = self._offsets[: end - begin] + chunk.start
            self._sequence_ids[begin:end] = chunk.sequence_id
            self._outputs[end - chunk.outputs : end] = 1
        self._batch.n_tokens = end
        return self._batch


_Value = TypeVar("_Value", np.float32, np.int32)


def view_rows(pointer: Any, shape: tuple[int, int], kind: type[_Value]) -> NDArray[_Value]:
    """Several times quicker than `np.ctypeslib.as_array`, which shows in a small model's step."""
    values = (ctypes.c_int32 * (shape[0] * shape[1])).from_address(ctypes.addressof(pointer.contents))
    return np.ndarray(shape, kind, memoryview(values))
