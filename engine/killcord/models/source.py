"""The files that hold a model, in a folder or a snapshot of a repo, and what can be wrong with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from killcord.values.errors import ModelError


class MissingFiles(ModelError):
    """The source lacks what is asked for. If it is a cached snapshot, the hub may still have it."""


class Source:
    """`label` tells it from all other sources. `files` are names under `root`, with forward slashes.

    A file may be listed and not yet be on disk. `download` puts it there; without one it is missing.
    `sizes` are those that the listing states.
    """

    def __init__(
        self,
        label: str,
        root: Path,
        files: Iterable[str],
        download: Callable[[str], None] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.label = label
        self.files = frozenset(files)
        self._root = root
        self._download = download
        self._sizes = sizes or {}

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        root = folder.resolve()
        # One level down is where quants and extra templates are kept, and a home folder stays quick to list.
        return cls(str(root), root, visible_files(root, [*root.iterdir(), *root.glob("*/*")]))

    def is_local(self, name: str) -> bool:
        return (self._root / name).is_file()

    def size(self, name: str) -> int:
        return (self._root / name).stat().st_size if self.is_local(name) else self._sizes.get(name, 0)

    def can_fetch(self, name: str) -> bool:
        return name in self.files and (self._download is not None or self.is_local(name))

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Where these files are on this machine, after any download."""
        for name in names:
            if not self.can_fetch(name):
                raise MissingFiles(f"{self.label} lacks {name!r}. Use a complete copy of the model.")
        for name in names:
            if self._download and not self.is_local(name):
                self._download(name)
        return [self._root / name for name in names]


def visible_files(root: Path, paths: Iterable[Path]) -> list[str]:
    """Leaves out hidden files, among them the `._model.gguf` that macOS puts on foreign disks."""
    names = (path.relative_to(root) for path in paths if path.is_file())
    return [name.as_posix() for name in names if not any(part.startswith(".") for part in name.parts)]


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def wrong_file(path: Path, otherwise: str) -> ModelError:
    """The error for a file that cannot be read as what it should be. `otherwise` continues "<path> ..."."""
    head = read_head(path)
    if not head:
        return ModelError(f"{path} is empty. Download it again.")
    if head.startswith(b"version https://git-lfs"):
        return ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
    if b"<!doctype html" in head.lower() or b"<html" in head.lower():
        return ModelError(f"{path} is a web page. Download the file from its /resolve/ link, not /blob/.")
    return ModelError(f"{path} {otherwise}")
