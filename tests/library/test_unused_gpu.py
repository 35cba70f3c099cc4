"""The advice for a GPU that the build cannot use, on made-up /dev and /sys trees."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import killcord
from killcord.backend import unused_gpu
from killcord.backend.llama import build
from support.system_files import write_tree

NVIDIA = {"dev/nvidiactl": ""}
README = (Path(__file__).parents[2] / "README.md").read_text()


def cards(*vendors):
    nodes = {f"renderD{128 + index}": vendor for index, vendor in enumerate(vendors)}
    return {f"dev/dri/{node}": "" for node in nodes} | {
        f"sys/class/drm/{node}/device/vendor": vendor for node, vendor in nodes.items()
    }


@pytest.fixture
def advice(tmp_path, monkeypatch):
    def on(files, libraries=(), backends=(), has_gpu=False, system="linux"):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            patch.setattr(unused_gpu.platform, "machine", lambda: "arm64")
            patch.setattr(unused_gpu, "ROOT", write_tree(tmp_path, files))
            patch.setattr(unused_gpu, "_has_library", libraries.__contains__)
            patch.setattr(build, "backend_named", backends.__contains__)
            patch.setattr(build, "has_gpu", lambda: has_gpu)
            return killcord.unused_gpu_advice()

    return on


@pytest.mark.parametrize(
    ("machine", "says", "wheel"),
    [
        ((NVIDIA, ["libcudart.so.12", "libvulkan.so.1"]), "NVIDIA GPU. To fix that, run", "cu125"),
        ((NVIDIA | cards("0x8086"), ["libvulkan.so.1"]), "NVIDIA GPU. To fix that, run", "vulkan"),
        ((NVIDIA,), "install CUDA 13 and run", "cu130"),
        ((cards("0x8086", "0x1002"), ["libamdhip64.so.7"]), "AMD GPU", "rocm72"),
        ((cards("0x8086"),), "Intel GPU. To fix that, install a Vulkan driver", "vulkan"),
        (({}, (), (), False, "darwin"), "Apple GPU. To fix that, run", "metal"),
    ],
)
def test_one_line_names_a_wheel_that_the_machine_can_load(advice, machine, says, wheel):
    line = advice(*machine)
    *_, index, requirement = line.split()
    assert says in line and sys.executable in line and "\n" not in line
    assert index.endswith(f"/{wheel}") and index in README
    assert requirement == f"llama-cpp-python=={version('llama-cpp-python')}"


@pytest.mark.parametrize(
    "files",
    [{}, cards("0x1af4"), {"sys/class/drm/renderD128/device/vendor": "0x10de"}],
    ids=["none", "a virtual display", "not given to the container"],
)
def test_nothing_is_said_without_a_gpu(advice, files):
    assert advice(files) is None


def test_nothing_is_said_if_the_build_uses_a_gpu(advice):
    assert advice(NVIDIA | cards("0x8086"), has_gpu=True) is None


def test_a_build_for_the_gpu_that_does_not_find_it_points_to_the_driver(advice):
    assert "Check its driver" in advice(NVIDIA, backends=["CUDA"])
