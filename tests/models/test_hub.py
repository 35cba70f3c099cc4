import hashlib
import random
import shutil
import subprocess
import sys
import time

import pytest

from models.checkpoints import Stop, find, metadata, refusal, tokenizer_file, write_checkpoint, write_json

REPO = "owner/model"
BIG = b"GGUF" + random.Random(0).randbytes(2 << 20)


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


def partial_bytes(hub):
    return sum(path.stat().st_size for path in partial_files(hub))


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_only_the_chosen_quant_is_downloaded_with_progress_and_in_silence(hub, capfd):
    hub.repos[REPO] = {"m-Q8_0.gguf": b"GGUF8", "m-Q4_K_M.gguf": BIG, "mmproj-F16.gguf": b"GGUFv"}
    reports = []
    model = find(REPO, reports.append)
    assert (model.name, model.path.read_bytes()) == (REPO, BIG)
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    positions = [
        it.done for it in reports if (it.activity, it.total) == ("Downloading m-Q4_K_M.gguf", len(BIG))
    ]
    assert positions == sorted(positions)
    assert positions[0] < positions[-1] == len(BIG)
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert find(REPO) == model
    assert hub.requests == []


def test_a_split_quant_keeps_the_names_of_its_parts(hub):
    parts = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.repos[REPO] = {name: b"GGUF" + name.encode() for name in [*parts, "m-Q4_K_M.gguf"]}
    model = find(f"{REPO}:q8_0")
    assert model.name == f"{REPO}:q8_0"
    assert model.path.name == "m-Q8_0-00001-of-00002.gguf"
    assert hub.downloads == parts

    model.path.with_name("m-Q8_0-00002-of-00002.gguf").resolve().unlink()
    assert find(f"{REPO}:q8_0") == model
    assert hub.downloads == [*parts, parts[1]]


def test_a_checkpoint_is_imported_and_then_starts_offline_at_any_quant(hub, folder):
    write_checkpoint(folder, shards=2)
    (folder / "chat_template.jinja").write_text("template")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    hub.publish(REPO, folder)
    model = find(REPO)
    assert sorted(hub.downloads) == sorted(hub.repos[REPO].keys() - {"pytorch_model.bin"})

    hub.requests.clear()
    assert find(REPO) == model
    assert metadata(find(f"{REPO}:Q8_0"))["tokenizer.chat_template"] == "template"
    assert hub.requests == []

    # A snapshot that lacks a listed file is completed, not imported without it.
    next(hub.cache.rglob("chat_template.jinja")).unlink()
    assert find(REPO) == model
    assert hub.requests != []


def test_what_another_tool_cached_starts_offline(hub):
    hub.repos[REPO] = {"m-Q8_0.gguf": b"GGUF8", "m-Q4_K_M.gguf": b"GGUF4"}
    script = f"import huggingface_hub as hub; hub.hf_hub_download({REPO!r}, 'm-Q8_0.gguf')"
    subprocess.run([sys.executable, "-c", script], check=True)
    hub.requests.clear()
    assert find(f"{REPO}:Q8_0").path.read_bytes() == b"GGUF8"
    assert hub.requests == []


def test_a_quant_stays_cached_when_the_repo_moves_on(hub):
    hub.repos[REPO] = {"m-Q8_0.gguf": b"GGUF8"}
    old = find(f"{REPO}:Q8_0")
    hub.repos[REPO]["m-Q6_K.gguf"] = b"GGUF6"
    assert find(f"{REPO}:Q6_K").path.parent != old.path.parent
    hub.go_down()
    assert find(f"{REPO}:Q8_0") == old


def test_another_branch_does_not_stand_in_for_main(hub):
    hub.repos[REPO] = {"m.gguf": b"GGUF main"}
    storage = hub.cache / "models--owner--model"
    for name, content in {"refs/draft": "a" * 40, f"snapshots/{'a' * 40}/m.gguf": "GGUF draft"}.items():
        (storage / name).parent.mkdir(parents=True)
        (storage / name).write_text(content)
    assert find(REPO).path.read_bytes() == b"GGUF main"


@pytest.mark.parametrize(
    ("file", "content", "quant"),
    [
        ("config.json", {"model_type": "gemma"}, ""),
        ("tokenizer.json", tokenizer_file() | {"normalizer": {"type": "NFC"}}, ""),
        ("README.md", {}, ":Q4_K_M"),
    ],
    ids=["architecture", "tokenizer", "quant"],
)
def test_a_refusal_comes_before_the_weights_are_downloaded(hub, folder, file, content, quant):
    write_checkpoint(folder)
    write_json(folder / file, content)
    hub.publish(REPO, folder)
    assert "GGUF" in refusal(REPO + quant)
    assert "model.safetensors" not in hub.downloads


def test_an_absent_quant_lists_those_that_exist(hub):
    hub.repos[REPO] = {"m-Q8_0.gguf": b"GGUF8", "m-Q4_K_M.gguf": b"GGUF4"}
    assert refusal(f"{REPO}:Q4_K") == f"{REPO} has no quant 'Q4_K'. Name one of: Q4_K_M, Q8_0."


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (lambda hub, _: hub.repos.clear(), "neither a path nor a Hugging Face repo"),
        (lambda hub, _: hub.gated.add(REPO), "is gated"),
        (lambda hub, _: hub.go_down(), "Check the connection"),
        (lambda hub, _: setattr(hub, "status", 503), "HTTP 503"),
        (lambda hub, _: hub.cache.touch(), "set HF_HUB_CACHE"),
        (lambda hub, _: hub.repos[REPO].update({"m.gguf": b"<html>"}), "web page"),
        (lambda _, monkeypatch: monkeypatch.setenv("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE"),
    ],
)
def test_trouble_gives_one_line(hub, monkeypatch, capfd, trouble, cause):
    hub.repos[REPO] = {"m.gguf": b"GGUF"}
    trouble(hub, monkeypatch)
    assert cause in refusal(REPO)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("transport", ["stalls", "uses_xet"])
def test_a_stalled_download_stops_at_once_and_the_next_one_completes(hub, transport):
    hub.repos[REPO] = {"m.gguf": BIG}
    setattr(hub, transport, True)
    stopped_at = []

    def stop_once_stalled(_):
        if hub.stalled.is_set():
            assert partial_files(hub)
            stopped_at.append(time.monotonic())
            raise Stop

    with pytest.raises(Stop):
        find(REPO, stop_once_stalled)
    assert time.monotonic() - stopped_at[0] < 1.5
    assert hub.hung_up.wait(5)

    setattr(hub, transport, False)
    assert find(REPO).path.read_bytes() == BIG
    assert partial_files(hub) == []


def test_a_download_does_not_outlive_a_killed_process_and_then_resumes(hub):
    hub.repos[REPO] = {"m.gguf": BIG}
    hub.stalls = True
    script = f"from killcord.models import find_model; find_model({REPO!r}, lambda progress: None)"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        has_stalled = hub.stalled.wait(30) and wait_until(lambda: partial_bytes(hub) >= len(BIG) // 2 - 2)
        process.kill()
    assert has_stalled
    assert hub.hung_up.wait(5)

    hub.stalls, hub.uses_xet, reports = False, True, []  # Xet cannot resume, and is passed over.
    assert find(REPO, reports.append).path.read_bytes() == BIG
    assert hub.offsets == [0, 1 << 20]
    assert min(it.done for it in reports if it.total) > 1 << 20
    assert partial_files(hub) == []


def test_whatever_an_earlier_download_left_the_files_are_right(hub):
    parts = {f"m-0000{number}-of-00004.gguf": BIG + bytes([number]) for number in (1, 2, 3, 4)}
    damaged, too_long, whole, unranged = parts.values()
    hub.repos[REPO], hub.without_ranges = parts, {"m-00004-of-00004.gguf"}
    (blobs := hub.cache / "models--owner--model" / "blobs").mkdir(parents=True)
    left = {damaged: bytes(1000), too_long: too_long + b"more", whole: whole, unranged: unranged[:1000]}
    for content, start in left.items():
        (blobs / f"{hashlib.sha256(content).hexdigest()}.killcord.incomplete").write_bytes(start)
    assert {path.name: path.read_bytes() for path in find(REPO).path.parent.iterdir()} == parts
    assert (hub.offsets, partial_files(hub)) == ([1000, 0, 0, 0], [])


def test_a_downloader_that_dies_gives_one_line(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    assert "ended unexpectedly" in refusal(REPO)
