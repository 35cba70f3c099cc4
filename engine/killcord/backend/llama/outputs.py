"""llama.cpp's output buffers as numpy arrays."""

import ctypes
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Value = TypeVar("_Value", np.float32, np.int32)


def view_rows(pointer: Any, shape: tuple[int, int], kind: type[_Value]) -> NDArray[_Value]:
    """Several times quicker than `np.ctypeslib.as_array`, which shows in a small model's step."""
    values = (ctypes.c_int32 * (shape[0] * shape[1])).from_address(ctypes.addressof(pointer.contents))
    return np.ndarray(shape, kind, memoryview(values))
