"""The files of /proc and /sys, any of which a system may lack or refuse."""

from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    return int(text) if (text := read_text(path)).isdecimal() else None
