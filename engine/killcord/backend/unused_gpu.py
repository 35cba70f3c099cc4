"""A GPU that the machine has and this build of llama.cpp cannot use, and the wheel that could."""

import ctypes
import platform
import shlex
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from killcord.backend.system_files import ROOT, read_text

_BINDING = "llama-cpp-python"
_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_NVIDIA_FILES = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")


class _Wheel(NamedTuple):
    folder: str  # of the index
    backend: str  # as ggml names it
    library: str = ""  # without which the wheel cannot be imported
    needs: str = ""


_VULKAN = _Wheel("vulkan", "Vulkan", "libvulkan.so.1", "a Vulkan driver")
# Makers, and the wheels of each, by preference.
_WHEELS = {
    "NVIDIA": (
        _Wheel("cu130", "CUDA", "libcudart.so.13", "CUDA 13"),
        _Wheel("cu125", "CUDA", "libcudart.so.12", "CUDA 12"),
        _VULKAN,
    ),
    "AMD": (_Wheel("rocm72", "ROCm", "libamdhip64.so.7", "ROCm 7.2"), _VULKAN),
    "Apple": (_Wheel("metal", "MTL"),),
    "Intel": (_VULKAN,),
}


def unused_gpu_advice() -> str | None:
    """One line that says how to put this machine's GPU to use, if llama.cpp can use none."""
    if not (maker := gpu_maker(ROOT)):
        return None
    from killcord.backend.llama import build  # so that `import killcord` does not load the native library

    if build.has_gpu():
        return None
    wheels = _WHEELS[maker]
    if any(build.backend_named(wheel.backend) for wheel in wheels):
        return f"This build is for the {maker} GPU but cannot find it. Check its driver and permissions."
    ready = next((wheel for wheel in wheels if not wheel.library or _has_library(wheel.library)), None)
    first = "" if ready else f"install {wheels[0].needs} and "
    command = _install_command(ready or wheels[0])
    return f"This build cannot use the {maker} GPU. To fix that, {first}run: {command}"


def gpu_maker(root: Path) -> str | None:
    """By the files in /dev, since a container's /sys also lists the GPUs that it was not given."""
    if sys.platform == "darwin":
        return "Apple" if platform.machine() == "arm64" else None
    if any((root / name).exists() for name in _NVIDIA_FILES):
        return "NVIDIA"
    vendors = (root / "sys/class/drm" / node.name / "device/vendor" for node in root.glob("dev/dri/renderD*"))
    found = {_PCI_VENDORS.get(read_text(vendor)) for vendor in vendors}
    return next((maker for maker in _WHEELS if maker in found), None)


def _has_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def _install_command(wheel: _Wheel) -> str:
    """From that index alone, so that a missing wheel is an error and not another build for the CPU."""
    binding, python = distribution(_BINDING), shlex.quote(sys.executable)
    by_uv = (binding.read_text("INSTALLER") or "").strip() == "uv"
    installer = f"uv pip install --python {python}" if by_uv else f"{python} -m pip install"
    wanted = f"{_BINDING}=={binding.version}"
    return f"{installer} --force-reinstall --no-deps --index-url {_INDEX}/{wheel.folder} {wanted}"
