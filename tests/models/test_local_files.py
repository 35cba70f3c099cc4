import subprocess
import sys
from pathlib import Path

import pytest

from killcord.models import LocalModel
from models.checkpoints import find, refusal, write_checkpoint
from models.ggufs import write_ggufs


def test_a_file_is_named_by_its_stem(folder):
    [path] = write_ggufs(folder, "Llama-3.2-1B.Q8_0.gguf")
    assert find(path) == find(str(path)) == LocalModel("Llama-3.2-1B.Q8_0", path)


def test_a_file_is_known_by_its_content_whatever_its_name(folder):
    [path] = write_ggufs(folder, "sha256:0a1b")
    assert find(str(path)) == LocalModel("sha256:0a1b", path)


def test_home_and_relative_paths(folder, monkeypatch, hub):
    [path] = write_ggufs(folder, "owner/repo/m.gguf")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    assert find("~/owner/repo/m.gguf").path == path
    assert find("owner/repo") == LocalModel("repo", path)
    monkeypatch.chdir(path.parent)
    assert find(".") == LocalModel("repo", path)
    assert find("..").name == "owner"
    assert not hub.requests


@pytest.mark.parametrize(
    "model",
    [
        "models/m.gguf",
        "./a/b",
        "/no/such",
        "~nobody-at-all/m",
        "a/b/c",
        "llama3",
        "a/b--c",
        "a\nb",
        Path("a/b"),
    ],
)
def test_a_missing_path_is_not_taken_for_a_repo(model, hub):
    assert "There is no file or folder" in refusal(model)
    assert not hub.requests


def test_names_that_are_no_paths_at_all():
    assert "empty" in refusal("")
    assert "too long" in refusal("/" + "x" * 5000)


@pytest.mark.parametrize("given", range(3))
def test_any_part_of_a_split_leads_to_the_first(folder, given):
    parts = write_ggufs(folder, *(f"big-0000{number}-of-00003.gguf" for number in (1, 2, 3)))
    assert find(parts[given]) == LocalModel("big", parts[0])


def test_links_to_parts_are_not_followed(folder):
    links = [folder / f"big-0000{number}-of-00002.gguf" for number in (1, 2)]
    for link, blob in zip(links, write_ggufs(folder, ".blobs/a", ".blobs/b"), strict=True):
        link.symlink_to(blob)
    assert find(links[1]).path == find(folder).path == links[0]


def test_a_missing_or_wrong_part_is_named(folder):
    first, _ = write_ggufs(folder, "big-00001-of-00003.gguf", "big-00003-of-00003.gguf")
    assert "big-00002-of-00003.gguf is missing" in refusal(first)
    assert "lacks 'big-00002-of-00003.gguf'" in refusal(folder)
    (folder / "big-00002-of-00003.gguf").touch()
    assert "big-00002-of-00003.gguf is empty" in refusal(first)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.gguf", b"", "is empty"),
        ("m.gguf", b"version https://git-lfs.github.com/spec/v1\noid sha256:0a", "git lfs pull"),
        ("m.gguf", b"\n<!doctype html>\n<html>", "web page"),
        ("m.gguf", b"PK\3\4", "not a GGUF"),
        ("model.safetensors", b"\2\0\0\0\0\0\0\0{}", "Give the folder"),
    ],
)
def test_a_wrong_file_is_explained(folder, name, content, cause):
    (folder / name).write_bytes(content)
    assert cause in refusal(folder / name)


def test_a_file_takes_no_quant(folder):
    [path] = write_ggufs(folder, "m.gguf")
    assert "drop ':Q8_0'" in refusal(f"{path}:Q8_0")


def test_a_folder_without_a_model(folder):
    (folder / "pytorch_model.bin").touch()
    write_ggufs(folder, "mmproj-F16.gguf")
    assert "holds no GGUF" in refusal(folder)


MANY = (
    *("m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_XS-imatrix.gguf", "m.fp16.gguf", "m-BF16.gguf"),
    *("m-Q2_K.gguf", "m-UD-Q2_K.gguf", "m-UD-Q4_K_XL.gguf", "m_q4_0_4_4.gguf", "m-q4_0.gguf"),
    *("Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"),
    *("m-Q8_0.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "m.mmproj-Q8_0.gguf", "imatrix_m.gguf", "._m-Q4_K_M.gguf"),
)


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k", "m-Q4_K.gguf"),
        (":IQ4_XS", "m-IQ4_XS-imatrix.gguf"),
        (":F16", "m.fp16.gguf"),
        (":bf16", "m-BF16.gguf"),
        (":Q2_K", "m-Q2_K.gguf"),
        (":ud-q2_k", "m-UD-Q2_K.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":Q4_0", "m-q4_0.gguf"),
        (":Q6_K", "Q6_K/m-00001-of-00002.gguf"),
        (":Q8_0", "m-Q8_0.gguf"),
        (":m-Q4_K.gguf", "m-Q4_K.gguf"),
    ],
)
def test_a_quant_is_matched_exactly(folder, quant, expected):
    write_ggufs(folder, *MANY)
    assert find(f"{folder}{quant}") == LocalModel(f"tiny{quant}", folder / expected)


@pytest.mark.parametrize(
    "names",
    [
        ["m-Q8_0.gguf", "m-Q2_K.gguf", "m-F16.gguf"],
        ["m-Q4_0.gguf", "m-Q8_0.gguf"],
        ["m.gguf", "imatrix.gguf"],
    ],
)
def test_the_default_without_q4_k_m(folder, names):
    best, *_ = write_ggufs(folder, *names)
    assert find(folder).path == best


def test_an_absent_quant_lists_those_that_exist(folder):
    write_ggufs(folder, "m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf")
    assert refusal(f"{folder}:F16").endswith("Name one of: BF16, Q4_K_M.")


def test_no_guess_is_made_between_two_models(folder):
    write_ggufs(folder, "one-Q4_K_M.gguf", "two-Q4_K_M.gguf")
    assert "one-Q4_K_M.gguf, two-Q4_K_M.gguf" in refusal(folder)


def test_a_gguf_beside_a_checkpoint_is_used_when_it_fits(folder, import_cache):
    write_checkpoint(folder)
    [ready] = write_ggufs(folder, "m-Q4_K_M.gguf")
    assert find(folder).path == ready
    assert find(f"{folder}:Q8_0").path.is_relative_to(import_cache)


def test_a_model_that_is_ready_needs_no_heavy_imports(folder, tmp_path):
    write_checkpoint(folder)
    find(folder)
    script = (
        "import sys; from killcord.models import find_model; before = set(sys.modules)\n"
        "for model in sys.argv[1:]: find_model(model, print)\n"
        "print({'gguf', 'huggingface_hub'} & set(sys.modules), set(sys.modules) & {'numpy'} - before)"
    )
    models = [folder, *write_ggufs(tmp_path, "m.gguf")]
    assert subprocess.check_output([sys.executable, "-c", script, *models], text=True) == "set() set()\n"
