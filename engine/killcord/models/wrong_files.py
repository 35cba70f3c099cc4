"""Recognises the files that people are left with in place of a model."""

from pathlib import Path

from killcord.values.errors import ModelError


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
