"""The process behind `backend.quantizing`. It imports nothing of Killcord's.

It takes one request, `{"source", "target", "quant"}`, in the protocol of `models.child`. Both files are
temporary: if its input ends before it has answered, it removes them, since its parent may have been killed.
"""

import ctypes
import json
import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path

import llama_cpp

_BUFFER_BYTES = 2**26  # llama.cpp would hold a whole tensor as F32
_TENSOR_DONE = re.compile(r"size = +([\d.]+) MiB")


def _send(**message: object) -> None:
    with suppress(BrokenPipeError):  # The parent is gone, and the main thread tidies up.
        os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


def _quantize(source: str, target: str, quant: str, finished: threading.Event) -> None:
    done, total, cause = 0, Path(source).stat().st_size, "no cause given"

    def on_log(level: int, text: bytes, _: object) -> None:
        """The log is all that the quantizer tells of its progress and its errors."""
        nonlocal done, cause
        line = text.decode(errors="replace")
        if size := _TENSOR_DONE.match(line):
            done = min(total, done + round(float(size[1]) * 2**20))
            _send(done=done, total=total)
        elif detail := line.partition("failed to quantize:")[2]:
            cause = " ".join(detail.split())

    callback = llama_cpp.llama_log_callback(on_log)
    llama_cpp.llama_log_set(callback, None)
    llama_cpp.llama_backend_init()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    options.max_buf_size = _BUFFER_BYTES
    if not llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(options)):
        finished.set()
        _send(done=total, total=total)
        _send(result=None)
    elif "iostream" in cause:  # all that C++ says of a full disk
        _send(error=f"Cannot write to {Path(target).parent}. Make room, or set KILLCORD_CACHE elsewhere.")
    else:
        _send(error=f"llama.cpp cannot quantize this model to {quant}: {cause}.")


def _serve() -> None:
    request, finished = json.loads(sys.stdin.readline()), threading.Event()
    threading.excepthook = lambda _: os._exit(1)  # or the parent would wait for ever
    threading.Thread(target=_quantize, kwargs={**request, "finished": finished}).start()
    sys.stdin.read()
    if not finished.is_set():
        for name in ("source", "target"):
            Path(request[name]).unlink(missing_ok=True)
    os._exit(0)


if __name__ == "__main__":
    _serve()
