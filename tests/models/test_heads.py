"""Which MTP head comes with a model."""

import pytest

from models.checkpoints import Stop, find
from models.ggufs import write_ggufs

REPO = "owner/model"
MODEL, HEAD, OTHER_HEAD = "m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf", "mtp-m-BF16.gguf"


@pytest.fixture
def repo(hub):
    hub.repos[REPO] = {name: b"GGUF" + name.encode() for name in (MODEL, HEAD, OTHER_HEAD)}
    return REPO


@pytest.mark.parametrize(
    ("model", "head", "others"),
    [
        ("m-Q4_K_M", "mtp-m-Q4_K_M", "mtp-m-Q4_0 mtp-m-Q8_0"),
        ("m-Q5_K_M", "mtp-m-Q4_0", "mtp-m-BF16 mtp-m-Q8_0"),
        ("m-Q6_K", "mtp-m-Q8_0", "mtp-m-Q4_0"),
        ("m-Q8_0", "mtp-draft", "m-Q4_0 mmproj-F16"),
        ("m-Q8_0", "mtp-m-F16", "mtp-draft-Q8_0"),
        ("Q8_0/m-Q8_0", "Q8_0/mtp-m", "mtp-m-Q8_0"),
        ("Q8_0/m-Q8_0", "mtp-m-F16", "Q4_0/m-Q4_0 Q4_0/mtp-m"),
        ("m-Q8_0", "MTP/mtp-m-Q8_0", "MTP/mtp-m-F16"),
        ("m-Q8_0", "mtp-m-F16-00001-of-00002", "mtp-m-F16-00002-of-00002"),
        ("m-4B-Q8_0", "mtp-M-4b-F16", "m-9B-Q8_0 mtp-m-9B-Q8_0"),
        ("m-4B-Q8_0", None, "m-9B-Q8_0 mtp-m-9B-Q8_0 mtp-m"),
        ("one/m-Q8_0", None, "two/m-Q8_0 two/mtp-m-Q8_0"),
    ],
)
def test_a_folder_gives_the_head_that_fits_best(folder, model, head, others):
    write_ggufs(folder, *(f"{name}.gguf" for name in (model, head, *others.split()) if name))
    assert find(f"{folder}:{model}").head == (head and folder / f"{head}.gguf")


@pytest.mark.parametrize(
    ("neighbour", "fits"),
    [
        ("mtp-Big-3.5-4B-Q8_0.gguf", True),
        ("mtp-big-3.5-4b.gguf", True),
        ("mtp-Big-3.5-9B-UD-Q4_K_XL.gguf", False),
        ("mtp-Big-3.5.gguf", False),
        ("mtp-Big-3.5-4B-Coder.gguf", False),
        ("Big-3.5-4B-Q8_0.gguf", False),
    ],
)
def test_a_single_file_takes_only_a_head_of_its_own_name(folder, neighbour, fits):
    model, other = write_ggufs(folder, "Big-3.5-4B.UD-Q4_K_XL.gguf", neighbour)
    assert find(model).head == (other if fits else None)
    assert find(model, with_head=False).head is None


def test_a_head_is_not_its_own_head(folder):
    [head] = write_ggufs(folder, HEAD)
    assert find(head).head is None


def test_a_head_that_is_no_gguf_is_left_out_with_a_warning(folder, caplog):
    [model] = write_ggufs(folder, MODEL)
    (folder / HEAD).write_text("version https://git-lfs.github.com/spec/v1")
    assert find(model).head is find(folder).head is None
    assert caplog.text.count("git lfs pull") == 2


def test_one_head_is_downloaded_with_the_model_and_then_found_offline(hub, repo):
    model = find(repo)
    assert model.head.read_bytes() == hub.repos[repo][HEAD]
    assert hub.downloads == [MODEL, HEAD]
    hub.requests.clear()
    assert find(repo) == model
    assert hub.requests == []


def test_a_model_cached_without_its_head_starts_offline(hub, repo, caplog):
    model = find(repo, with_head=False)
    assert (model.head, hub.downloads, caplog.text) == (None, [MODEL], "")
    hub.requests.clear()
    assert find(repo) == model
    assert HEAD in caplog.text

    [cached] = write_ggufs(model.path.parent, OTHER_HEAD)
    assert find(repo).head == cached
    assert hub.requests == []


def test_a_head_that_fails_to_download_is_left_out_with_a_warning(hub, repo, caplog):
    hub.forbidden.add(HEAD)
    model = find(repo)
    assert (model.path.name, model.head) == (MODEL, None)
    [warning] = caplog.records
    assert warning.levelname == "WARNING"
    assert HEAD in warning.message and "HTTP 403" in warning.message


def test_stopping_during_the_download_of_a_head_stops_the_search(repo):
    def stop_at_the_head(progress):
        if HEAD in progress.activity:
            raise Stop

    with pytest.raises(Stop):
        find(repo, stop_at_the_head)
