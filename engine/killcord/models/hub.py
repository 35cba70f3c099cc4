"""Snapshots of a Hugging Face repo, kept in the cache that all Hugging Face tools share.

The hub's client runs in a child process, so that it can be stopped at any moment. In a thread it could not
be: hf_xet reports progress from threads of its own and stops only for a signal in the main thread, and a
stalled socket or a wait for another process's lock reports nothing at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name

from killcord.models.child import open_child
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
        sizes = _listed_sizes(repo, folder.name)
        yield Source(repo, folder, sizes or visible_files(folder, folder.rglob("*")), sizes=sizes)


@contextmanager
def open_latest_snapshot(repo: str, report: Report) -> Iterator[Source]:
    """However the block is left, the download has ended. The next one takes up its partial file."""
    script, job = Path(__file__).with_name("downloader_child.py"), f"The download of {repo}"
    with open_child(script, repo, constants.HF_HUB_CACHE, job=job, report=report) as child:
        commit, files = child.ask({}, f"Looking up {repo}")

        def download(name: str) -> None:
            child.ask({"commit": commit, "name": name}, f"Downloading {name}")

        yield Source(
            repo, _storage(repo) / "snapshots" / commit, files, download, _listed_sizes(repo, commit)
        )


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=repo, repo_type="model")


def _listed_sizes(repo: str, commit: str) -> dict[str, int]:
    """The hub's own listing shows what a partial download lacks, but not every tool stores one."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(repo, revision=commit)}
    except CachedRepoTreeNotFoundError:
        return {}
