"""The GPUs that a model may use, and their memory."""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from killcord.backend.fitting import Memory
from killcord.backend.llama import lazy_pool, machine
from killcord.backend.llama.build import GPU, INTEGRATED_GPU, fastest_devices, local_devices
from killcord.backend.llama.native import call
from killcord.backend.llama.rpc import rpc_devices
from killcord.values.errors import ModelError
from killcord.values.settings import Settings

# Drivers take memory at the first step that no buffer shows, and a lack of it then ends the process.
_MARGIN, _SMALL_MARGIN, _SMALL_CARD = 2**30, 2**29, 5 * 2**30
_RAM_MARGIN = 2**29


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("id", c_char_p),
        ("capabilities", c_bool * 16),
    )


class Device(NamedTuple):
    handle: int
    name: str
    memory: Memory


def usable_devices(settings: Settings) -> list[Device]:
    """Those of other machines come first, so that the logits need not cross the network."""
    lent = rpc_devices(settings.rpc_workers)
    local = [device.handle for device in local_devices()]
    found = {handle: _properties(handle) for handle in (*lent, *local)}
    devices = {
        handle: _device(
            handle, f"RPC{lent.index(handle)}" if handle in lent else its.name.decode(), its, settings
        )
        for handle, its in found.items()
        if its.type in (GPU, INTEGRATED_GPU)
    }
    if settings.device:
        chosen = list(_named(settings.device, list(devices.values())))
    else:
        cards: dict[object, int] = {}
        for card in fastest_devices():  # One can be seen through two backends.
            cards.setdefault(found[card.handle].id or card.handle, card.handle)
        chosen = [devices[handle] for handle in (*lent, *cards.values()) if handle in devices]
    if len(settings.tensor_shares) > len(chosen) > 0:
        raise ModelError(f"--tensor-split has {len(settings.tensor_shares)} parts, for {len(chosen)} devices")
    return chosen[: 1 if settings.split_mode == "none" else None]


def ram() -> Memory:
    spare = machine.spare_memory(lazy_pool.promised_bytes())
    return Memory("RAM", max(0, spare - min(_RAM_MARGIN, spare // 8)), machine.total_memory())


def buffer_type(name: str, devices: Sequence[Device]) -> int:
    if name == "CPU":
        return int(call("ggml_backend_cpu_buffer_type", c_void_p))
    (device,) = _named(name, devices)
    return int(call("ggml_backend_dev_buffer_type", c_void_p, c_void_p(device.handle)))


def _named(names: str, devices: Sequence[Device]) -> Iterator[Device]:
    known = {device.name.lower(): device for device in devices}
    for name in dict.fromkeys(name.strip() for name in names.split(",")) if names != "none" else ():
        if name.lower() not in known:
            there = ", ".join(device.name for device in devices) or "none"
            raise ModelError(f"there is no device {name!r}. This build can use: {there}")
        yield known[name.lower()]


def _properties(handle: int) -> _Properties:
    call("ggml_backend_dev_get_props", None, c_void_p(handle), ctypes.byref(properties := _Properties()))
    return properties


def _device(handle: int, name: str, properties: _Properties, settings: Settings) -> Device:
    most = min(properties.free, settings.gpu_bytes or properties.free)
    room = min(most, properties.free - (_SMALL_MARGIN if properties.total < _SMALL_CARD else _MARGIN))
    is_in_ram = properties.type == INTEGRATED_GPU or name.startswith("MTL")
    label = f"{name} ({properties.description.decode(errors='replace')})"
    return Device(handle, name, Memory(label, max(0, room), most, is_in_ram))
