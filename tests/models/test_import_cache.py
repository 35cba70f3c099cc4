import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from killcord.models import importer
from models.checkpoints import (
    CONFIG,
    Stop,
    find,
    random_weights,
    refusal,
    write_checkpoint,
    write_safetensors,
)

# Stops in the middle of its import until it is given a line.
PAUSING_IMPORT = """
import sys
from killcord.models import find_model
pauses = [lambda: input("paused\\n")]
print(find_model(sys.argv[1], lambda progress: pauses and pauses.pop()()).path)
"""


def stored(import_cache):
    return [path for path in import_cache.rglob("*.*") if path.is_file()]


@pytest.fixture
def paused_import(folder):
    write_checkpoint(folder)
    command = [sys.executable, "-c", PAUSING_IMPORT, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "paused\n"
        yield process
        process.kill()


def test_a_checkpoint_is_imported_once_with_progress_and_in_silence(folder, import_cache, capfd):
    _, weights = write_checkpoint(folder)
    first, second = [], []
    model = find(folder, first.append)
    assert model.name == "tiny"
    assert len(first) == len(weights)
    assert first[-1].done == first[-1].total == sum(it.nbytes for it in weights.values())
    assert find(folder, second.append) == model
    assert second == []
    assert stored(import_cache) == [model.path]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "change",
    [
        lambda folder, _: write_safetensors(folder / "model.safetensors", random_weights(CONFIG, seed=1)),
        lambda folder, _: (folder / "tokenizer_config.json").write_text('{"eos_token": "<s>"}'),
        lambda folder, _: (folder / "chat_template.jinja").write_text("new"),
        lambda _, monkeypatch: monkeypatch.setattr(importer, "VERSION", importer.VERSION + 1),
    ],
)
def test_a_change_replaces_the_entry(folder, import_cache, monkeypatch, change):
    write_checkpoint(folder)
    old = find(folder).path
    change(folder, monkeypatch)
    new = find(folder).path
    assert new != old
    assert stored(import_cache) == [new]


def test_quants_and_folders_of_one_name_are_kept_apart(folder, import_cache):
    (namesake := folder.parent / "other" / folder.name).mkdir(parents=True)
    write_checkpoint(folder)
    write_checkpoint(namesake)
    paths = [find(model).path for model in (folder, namesake, f"{folder}:Q8_0", f"{folder}:q8_0")]
    assert paths[2] == paths[3]
    assert sorted(stored(import_cache)) == sorted(paths[:3])


def test_the_default_place_is_the_users_cache(folder, tmp_path, monkeypatch):
    write_checkpoint(folder)
    monkeypatch.delenv("KILLCORD_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert find(folder).path.is_relative_to(tmp_path / "xdg/killcord")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert find(folder).path.is_relative_to(tmp_path / ".cache/killcord")


def test_a_stopped_import_leaves_nothing(folder, import_cache):
    def stop_halfway(progress):
        if progress.done > progress.total / 2:
            assert [path.suffix for path in stored(import_cache)] == [".partial"]
            raise Stop

    write_checkpoint(folder)
    with pytest.raises(Stop):
        find(folder, stop_halfway)
    assert stored(import_cache) == []
    assert find(folder).path.is_file()


def test_a_second_process_waits_for_the_first(folder, paused_import):
    activities, waiting = set(), Event()

    def report(progress):
        activities.add(progress.activity)
        waiting.set()

    with ThreadPoolExecutor() as pool:
        second = pool.submit(find, folder, report)
        has_waited = waiting.wait(30)
        first_path, _ = paused_import.communicate("\n")
    assert has_waited
    assert str(second.result().path) == first_path.strip()
    assert activities == {"Waiting for another import of this model"}


def test_the_wait_can_be_stopped(folder, paused_import):
    def stop(progress):
        raise Stop(progress.activity)

    with pytest.raises(Stop, match="Waiting"):
        find(folder, stop)


def test_what_a_killed_import_left_is_cleared(folder, import_cache, paused_import):
    paused_import.kill()
    paused_import.wait()
    assert [path.suffix for path in stored(import_cache)] == [".partial"]
    path = find(folder).path
    assert stored(import_cache) == [path]


def test_a_cache_that_cannot_be_written(folder, import_cache):
    write_checkpoint(folder)
    import_cache.touch()
    assert "set KILLCORD_CACHE" in refusal(folder)


def test_running_out_of_room(folder, import_cache):
    write_checkpoint(folder)
    script = (
        "import resource, sys; from killcord.models import find_model\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
        "find_model(sys.argv[1], lambda progress: None)"
    )
    ended = subprocess.run([sys.executable, "-Bc", script, folder], capture_output=True, text=True)
    assert "ModelError: Cannot write the imported model" in ended.stderr.splitlines()[-1]
    assert stored(import_cache) == []
