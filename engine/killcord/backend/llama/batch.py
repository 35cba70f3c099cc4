"""llama.cpp's input batch, and its output buffers as numpy arrays."""

import ctypes
from collections.abc import Sequence
from ctypes import PYFUNCTYPE, c_bool, c_int32, c_void_p
from typing import Any, TypeVar

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from killcord.backend.protocol import Chunk, Logits


def _holding_the_gil(name: str, *types: Any) -> Any:
    """These are called for each token. Giving the GIL away so often would cost milliseconds each time."""
    return PYFUNCTYPE(*types)((f"llama_batch_ext_{name}", llama_cpp.llama_cpp._lib))


_add_token = _holding_the_gil("add_token", c_int32, c_void_p, c_int32, c_int32)
_set_position = _holding_the_gil("set_pos", c_bool, c_void_p, c_int32, c_void_p)
_set_output = _holding_the_gil("set_output_logits", c_bool, c_void_p, c_int32, c_bool)
_set_state = _holding_the_gil("set_embd_state", c_bool, c_void_p, c_int32, llama_cpp.llama_embd)
_clear = _holding_the_gil("clear", None, c_void_p)


class Batch:
    def __init__(self, context: llama_cpp.llama_context_p) -> None:
        handle = llama_cpp.llama_batch_ext_init(context)
        assert handle
        self.handle = handle
        self._position = c_int32()

    def fill(self, chunks: Sequence[Chunk], all_outputs: bool = False, states: Logits | None = None) -> int:
        """Gives the number of tokens. An MTP head takes a row of `states` with each."""
        handle, position, index = self.handle, self._position, -1
        address = ctypes.addressof(position)
        _clear(handle)
        for sequence_id, start, tokens, outputs, *_ in chunks:
            first_output = start if all_outputs else start + len(tokens) - outputs
            for position.value, token in enumerate(tokens.tolist(), start):
                if (index := _add_token(handle, sequence_id, token)) < 0:
                    cause = (
                        "it is full",
                        f"there is no token {token}",
                        f"there is no sequence {sequence_id}",
                    )
                    raise ValueError(f"llama.cpp refuses the batch: {cause[-1 - index]}")
                _set_position(handle, index, address)
                if position.value >= first_output:
                    _set_output(handle, index, True)
        for at, row in enumerate(() if states is None else states):
            _set_state(
                handle,
                at,
                llama_cpp.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row)),
            )
        return index + 1

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self.handle)


_Value = TypeVar("_Value", np.float32, np.int32)


def view_rows(pointer: Any, shape: tuple[int, int], kind: type[_Value]) -> NDArray[_Value]:
    """Several times quicker than `np.ctypeslib.as_array`, which shows in a small model's step."""
    values = (ctypes.c_int32 * (shape[0] * shape[1])).from_address(ctypes.addressof(pointer.contents))
    return np.ndarray(shape, kind, memoryview(values))
