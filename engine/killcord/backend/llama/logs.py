"""llama.cpp's log, turned into the `killcord.llama` logger's debug records."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

_ERROR = 4  # GGML_LOG_LEVEL_ERROR

logger = logging.getLogger("killcord.llama")
# llama.cpp has one log callback for the process, so this is how an error finds the call that caused it.
_listening = threading.local()


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    logger.debug("%s", line)
    if level == _ERROR and (errors := getattr(_listening, "errors", None)) is not None:
        errors.append(" ".join(line.split()))


_CALLBACK = llama_cpp.llama_log_callback(_on_log)


@contextmanager
def captured_errors() -> Iterator[list[str]]:
    """Collect the errors that llama.cpp logs on this thread: its calls only return NULL or a code."""
    llama_cpp.llama_log_set(_CALLBACK, None)
    errors = _listening.errors = list[str]()
    try:
        yield errors
    finally:
        del _listening.errors
