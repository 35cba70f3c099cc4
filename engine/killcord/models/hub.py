"""Snapshots of a Hugging Face repo, kept in the cache that all Hugging Face tools share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name

from killcord.models.downloader import open_downloader
from killcord.models.source import Source, visible_files
from killcord.values.observer import Report


def cached_snapshots(repo: str) -> Iterator[Source]:
    """The main branch as it was last seen, then its earlier states. Makes no network call."""
    storage = _storage(repo)
    refs = {ref.name: ref.read_text() for ref in storage.glob("refs/**/*") if ref.is_file()}
    main = refs.pop("main", None)
    folders = [
        folder
        for folder in storage.glob("snapshots/[!.]*")
        if folder.name == main or folder.name not in refs.values()
    ]
    for folder in sorted(folders, key=lambda it: (it.name == main, it.stat().st_mtime), reverse=True):
        yield Source(repo, folder, _known_files(repo, folder))


@contextmanager
def open_latest_snapshot(repo: str, report: Report) -> Iterator[Source]:
    with open_downloader(repo, constants.HF_HUB_CACHE, report) as downloader:
        commit, files = downloader.list_files()
        yield Source(repo, _storage(repo) / "snapshots" / commit, files, partial(downloader.download, commit))


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=repo, repo_type="model")


def _known_files(repo: str, folder: Path) -> list[str]:
    """The hub's own listing shows what a partial download lacks, but not every tool stores one."""
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=folder.name)]
    except CachedRepoTreeNotFoundError:
        return visible_files(folder, folder.rglob("*"))
