"""What this build of llama.cpp can compute on."""

from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

import llama_cpp

from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.native import call

_CPU, GPU, INTEGRATED_GPU = 0, 1, 2  # of ggml_backend_dev_type


@dataclass(frozen=True, slots=True)
class LocalDevice:
    handle: int
    name: str
    kind: int

    def describe(self) -> str:
        handle, free, total = c_void_p(self.handle), c_size_t(), c_size_t()
        call("ggml_backend_dev_memory", None, handle, byref(free), byref(total))
        model = call("ggml_backend_dev_description", c_char_p, handle).decode(errors="replace").strip()
        return f"{self.name} ({model}, {total.value >> 20} MiB)"


def local_devices() -> list[LocalDevice]:
    _start()
    count = call("ggml_backend_dev_count", c_size_t)
    handles = (call("ggml_backend_dev_get", c_void_p, c_size_t(index)) for index in range(count))
    return [
        LocalDevice(
            handle,
            call("ggml_backend_dev_name", c_char_p, c_void_p(handle)).decode(),
            call("ggml_backend_dev_type", c_int, c_void_p(handle)),
        )
        for handle in handles
    ]


def fastest_devices() -> list[LocalDevice]:
    """The graphics cards, or else the integrated GPUs, or else the CPU."""
    devices = local_devices()
    by_kind = ([it for it in devices if it.kind == kind] for kind in (GPU, INTEGRATED_GPU, _CPU))
    return next(filter(None, by_kind))


def has_gpu() -> bool:
    return any(device.kind in (GPU, INTEGRATED_GPU) for device in local_devices())


def backend_named(name: str) -> int | None:
    """Its `ggml_backend_reg_t`, if the build has it."""
    _start()
    handle: int | None = call("ggml_backend_reg_by_name", c_void_p, name.encode())
    return handle


def _start() -> None:
    with captured_errors():
        llama_cpp.llama_backend_init()
        call("ggml_backend_reg_count", c_size_t)  # The backends look for their devices on first use, and log.
