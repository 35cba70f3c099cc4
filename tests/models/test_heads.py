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


def write_sized(folder, sizes):
    for name, size in sizes.items():
        (folder / f"{name}.gguf").write_bytes(b"GGUF".ljust(size))


@pytest.mark.parametrize(
    "drafter", ["dflash-m", "eagle3-m", "dspark-m", "EAGLE3-other", "m-dflash", "m-speculator.eagle3"]
)
def test_another_kind_of_drafter_is_neither_the_model_nor_its_head(folder, drafter):
    write_sized(folder, {"m-Q8_0": 8500, f"{drafter}-Q4_K_M": 500})
    for model in (find(folder), find(folder / "m-Q8_0.gguf")):
        assert (model.path.name, model.head) == ("m-Q8_0.gguf", None)


@pytest.mark.parametrize(
    ("head", "size"), [("m-mtp-Q4_K_M", 500), ("m-Q4_K_M-MTP", 500), ("m-MTP-BF16", 5000)]
)
def test_a_small_file_with_mtp_inside_its_name_is_a_head(folder, head, size):
    write_sized(folder, {"m-Q8_0": 8500, head: size})
    for model in (find(folder), find(folder / "m-Q8_0.gguf")):
        assert (model.path.name, model.head.stem) == ("m-Q8_0.gguf", head)
    assert find(folder / f"{head}.gguf").head is None


@pytest.mark.parametrize(
    "neighbours", [{}, {"Big-9B-Q8_0": 8500}, {"Big-9B-MTP-F16": 16000, "Huge-Q8_0": 70000}]
)
@pytest.mark.parametrize("name", ["Big-9B-MTP-Q4_K_M", "big-9b-mtp-q4_k_m", "Big-9B-DSpark-Q4_K_M"])
def test_a_whole_model_may_have_such_a_word_in_its_name(folder, name, neighbours):
    write_sized(folder, {name: 4900} | neighbours)
    model = find(folder)
    assert (model.path.stem, model.head) == (name, None)
    assert [other for other in neighbours if find(f"{folder}:{other}").head] == []


def test_the_sizes_in_a_repos_listing_tell_drafters_from_models_before_any_download(hub):
    sizes = {"m-Q8_0": 8500, "m-mtp-Q4_K_M": 500, "m-dspark-Q4_K_M": 500, "eagle3-m-Q4_K_M": 500}
    hub.repos[REPO] = {f"{name}.gguf": f"GGUF{name}".encode().ljust(size) for name, size in sizes.items()}
    model = find(REPO)
    assert [model.path.name, model.head.name] == hub.downloads == ["m-Q8_0.gguf", "m-mtp-Q4_K_M.gguf"]
    hub.go_down()
    assert find(REPO) == model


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
