"""K-quants, which llama.cpp's quantizer makes in a child process."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
from gguf import GGUFReader, LlamaFileType, dequantize

import killcord
from killcord.backend import quantizing
from killcord.models import find_model
from killcord.values.errors import ModelError
from models.checkpoints import CONFIG, Stop, metadata, random_weights, tensor_types, write_checkpoint
from models.test_import_cache import stored

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}  # a block has 256 values


def find(model, report=lambda progress: None):
    return find_model(model, report, quantizing.quantize)


def quantizers():
    return [child for child in psutil.Process().children() if "quantizer_child" in str(child.cmdline())]


def test_a_k_quant_is_made_once_with_progress_and_in_silence(folder, import_cache, capfd):
    _, weights = write_checkpoint(folder, dtype="BF16", **WIDE)
    first, second = [], []
    model = find(f"{folder}:q4_k_m", first.append)
    assert metadata(model)["general.file_type"] == LlamaFileType.MOSTLY_Q4_K_M
    assert set(tensor_types(model).values()) == {"F32", "Q4_K", "Q6_K"}
    [up] = (tensor for tensor in GGUFReader(model.path).tensors if tensor.name == "blk.0.ffn_up.weight")
    error = dequantize(up.data, up.tensor_type) - weights["model.layers.0.mlp.up_proj.weight"]
    assert np.abs(error).max() < 0.03
    done = [it.done for it in first if it.activity == "Quantizing to Q4_K_M"]
    assert done == sorted(done)
    assert len(set(done)) > 5
    assert done[-1] == first[-1].total
    assert find(f"{folder}:Q4_K_M", second.append).path == model.path
    assert (second, stored(import_cache), quantizers()) == ([], [model.path], [])
    assert capfd.readouterr() == ("", "")


async def test_the_library_fetches_and_runs_k_quants(folder):
    write_checkpoint(folder, **WIDE)
    assert "Q2_K" in tensor_types(await killcord.fetch_model(f"{folder}:Q2_K")).values()
    async with killcord.open_engine(f"{folder}:Q6_K") as engine:
        async with engine.complete("a", max_tokens=3, ignore_eos=True) as reply:
            assert (await reply.collect()).usage.completion_tokens == 3


def test_rows_too_short_for_a_block_get_another_type(folder):
    write_checkpoint(folder)
    assert "Q5_0" in tensor_types(find(f"{folder}:Q4_K_S")).values()


def test_a_quant_that_needs_an_importance_matrix_is_refused(folder):
    write_checkpoint(folder)
    with pytest.raises(ModelError, match=r"as 'IQ2_XS'\. Name one of F32, .* Q4_K_M,"):
        find(f"{folder}:IQ2_XS")


def test_weights_that_llama_cpp_refuses(folder, import_cache):
    weights = random_weights(CONFIG | WIDE)
    weights["lm_head.weight"][5, 5] = np.nan
    write_checkpoint(folder, weights=weights, **WIDE)
    with pytest.raises(ModelError, match=r"cannot quantize this model to Q4_K_M: .*output\.weight"):
        find(f"{folder}:Q4_K_M")
    assert stored(import_cache) == []


@pytest.mark.parametrize("crash", [False, True])
def test_a_stop_or_a_crash_leaves_no_file_and_no_process(folder, import_cache, crash):
    def interfere(progress):
        if progress.activity.startswith("Quantizing") and crash:
            for child in quantizers():
                child.kill()
        elif progress.activity.startswith("Quantizing") and progress.done:
            raise Stop

    write_checkpoint(folder, **WIDE)
    with pytest.raises(ModelError, match="ended unexpectedly") if crash else pytest.raises(Stop):
        find(f"{folder}:Q4_K_M", interfere)
    assert (stored(import_cache), quantizers()) == ([], [])


def test_the_child_of_a_killed_import_ends_and_removes_its_files(folder, import_cache):
    write_checkpoint(folder, **WIDE | {"intermediate_size": 4096})
    script = (
        "import sys; from killcord.backend.quantizing import quantize\n"
        "from killcord.models import find_model\n"
        "find_model(sys.argv[1], lambda it: 'Quant' in it.activity and input('paused\\n'), quantize)"
    )
    command = [sys.executable, "-c", script, f"{folder}:Q4_K_M"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    assert child.wait(30) is None
    assert stored(import_cache) == []
