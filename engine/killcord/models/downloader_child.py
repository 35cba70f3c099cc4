"""The process behind `hub`: `downloader_child.py REPO CACHE`. It imports nothing of Killcord's.

In the protocol of `child`, `{}` lists the repo and `{"commit", "name"}` downloads a file.
"""

import errno
import hashlib
import json
import os
import re
import signal
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from huggingface_hub import (
    HfFileMetadata,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    model_info,
    snapshot_download,
)
from huggingface_hub.file_download import http_get, repo_folder_name, xet_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

_CLEAN_UP_LIMIT = 2.0
_CHUNK_BYTES = 1 << 18
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of a large file
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def _send(**message: object) -> None:
    os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


class _ProgressSender:
    """As much of a progress bar as the hub's client uses."""

    def __init__(self, total: int | None = None, initial: int = 0, **_looks: object) -> None:
        self._total = total
        self._written = self._received = initial

    def update(self, count: int) -> None:
        self._written += count
        self._send_position()

    def update_transfer(self, count: int) -> None:
        self._received += count
        self._send_position()

    def _send_position(self) -> None:
        # Xet writes long after it receives, and receives less than it writes.
        done = max(self._written, self._received)
        _send(done=min(done, self._total or done), total=self._total)

    def _ignore(self, *_args: object, **_options: object) -> None:
        pass

    set_postfix_str = set_transfer_postfix_str = __exit__ = _ignore

    def __enter__(self) -> Self:
        return self


def _list_files(repo: str, cache: str) -> tuple[str | None, list[str]]:
    info = model_info(repo, revision="main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
    # Downloads nothing, but stores the listing and the branch's commit for starts without a network.
    snapshot_download(repo, cache_dir=cache, allow_patterns=[])
    return info.sha, [file.rfilename for file in info.siblings or []]


_BAR: Any = _ProgressSender


def _download(repo: str, cache: str, commit: str, name: str) -> None:
    """The hub's client throws a partial file away, so a large one is put in its cache for it to find."""
    url, folder = hf_hub_url(repo, name, revision=commit), repo_folder_name(repo_id=repo, repo_type="model")
    file = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
    if file.etag and file.size and _SHA256.fullmatch(file.etag):
        blob, lock = (
            Path(cache, folder, "blobs", file.etag),
            Path(cache, ".locks", folder, f"{file.etag}.lock"),
        )
        for path in (blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):  # the one that the hub's client takes
            if not blob.exists():
                _complete(partial := blob.with_suffix(".killcord.incomplete"), url, file)
                partial.replace(blob)
    hf_hub_download(repo, name, revision=commit, cache_dir=cache, tqdm_class=_BAR)


def _complete(partial: Path, url: str, file: HfFileMetadata) -> None:
    """Xet is faster, but cannot begin in the middle. What is left from before must pass the hash."""
    partial.touch()
    if 0 < partial.stat().st_size <= (file.size or 0):
        _append_the_rest(partial, url, file)
        with partial.open("rb") as whole:
            if hashlib.file_digest(whole, "sha256").hexdigest() == file.etag:
                return
    partial.write_bytes(b"")
    if file.xet_file_data and find_spec("hf_xet") and not constants.HF_HUB_DISABLE_XET:
        xet_get(
            incomplete_path=partial,
            xet_file_data=file.xet_file_data,
            headers=build_hf_headers(),
            expected_size=file.size,
            tqdm_class=_BAR,
        )
    else:
        _append_the_rest(partial, url, file)


def _append_the_rest(partial: Path, url: str, file: HfFileMetadata) -> None:
    with partial.open("r+b") as output:
        done, headers = output.seek(0, os.SEEK_END), build_hf_headers() | {"Accept-Encoding": "identity"}
        http_get(url, output, resume_size=done, headers=headers, expected_size=file.size, tqdm_class=_BAR)


def _explain(error: BaseException, repo: str, cache: str) -> str:
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _explain(cause, repo, cache)
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {_LOG_IN}."
        case errors.RepositoryNotFoundError():
            return f"{repo} is neither a path nor a Hugging Face repo. If it is a private repo, {_LOG_IN}."
        case errors.OfflineModeIsEnabled():
            return f"{repo} is not fully cached, and HF_HUB_OFFLINE is set. Unset it to download the model."
        case errors.HfHubHTTPError(response=response):
            fix = f"Check its name, and {_LOG_IN}"
            if response.status_code == 429 or response.is_server_error:
                fix = "Try again later"
            return f"{constants.ENDPOINT} answered HTTP {response.status_code} for {repo}. {fix}."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return (
                f"Cannot write to {cache}: {error.strerror}. Fix that, or set HF_HUB_CACHE to another folder."
            )
    return f"Cannot download {repo} from {constants.ENDPOINT} ({detail}). Check the connection and try again."


def _read_requests(requests: SimpleQueue[bytes]) -> None:
    # Unbuffered: a thread that holds the lock of sys.stdin makes the interpreter abort at exit.
    for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0):
        requests.put(line)
    # On KeyboardInterrupt the hub's client ends its Xet session, and the partial file is flushed.
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_CLEAN_UP_LIMIT)
    os._exit(1)


def _serve(repo: str, cache: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES  # The default of 10 MB freezes the bar on a slow line.
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    while True:
        request = json.loads(requests.get())
        try:
            if request:
                _download(repo, cache, **request)
                _send(result=None)
            else:
                _send(result=_list_files(repo, cache))
        except Exception as error:
            _send(error=_explain(error, repo, cache))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
