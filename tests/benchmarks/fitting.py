"""Plans beside the memory that is really used, a window model beside llama-server, and a long prompt.

uv run python tests/benchmarks/fitting.py LLAMA_SERVER
"""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
from wide import is_healthy

from killcord import Settings
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from killcord.testing.random_weights import write_random_model

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.stand_in import lender

MIB = 2**20
POOL = 2048
SHAPES = {"attention": "wide-vocabulary", "window": "window-93m", "hybrid": "hybrid-93m", "MoE": "moe-52m"}
KILLCORD = [sys.executable, "-m", "killcord_server", "serve"]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).astype(np.int32)


def resident(process):
    return sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))


def planned_and_used(path):
    """On a stand-in for a GPU, whose processes hold nothing else, once the pool has been filled."""
    with lender() as (process, address):
        before, settings = (
            resident(worker := psutil.Process(process.pid)),
            Settings(rpc=address, kv_tokens=POOL),
        )
        with closing(LlamaLoader(path).load(settings, lambda progress: None)) as backend:
            for start in range(0, POOL, 512):
                backend.step([Chunk(0, start, tokens(512), backend.info.drafts.batch, 0)])
            return backend.info.plan.shares[0].total, resident(worker) - before


@contextmanager
def served(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--port", str(port)], **quiet) as process:
        try:
            with httpx.Client(base_url=url, timeout=600) as http:
                while process.poll() is None and not is_healthy(http, url):
                    time.sleep(0.05)
                yield http, psutil.Process(process.pid)
        finally:
            process.terminate()


def complete(http, length):
    body = {"prompt": tokens(length, length).tolist(), "max_tokens": 1, "logit_bias": {"97": 100}}
    return http.post("/v1/completions", json=body).raise_for_status().json()["usage"]["prompt_tokens"]


def compare_windows(path, llama_server):
    """Killcord takes its pages only as it uses them, so its plan is given too."""
    for ctx in (8192, 32_768, 131_072):
        ours = LlamaLoader(path).plan(Settings(ctx=ctx, kv_tokens=ctx), lambda progress: None)
        with served([llama_server, "-m", path, "-c", str(ctx), "--no-repack"]) as (http, process):
            complete(http, 1)
            theirs = resident(process)
        with served([*KILLCORD, path, "-c", str(ctx)]) as (http, process):
            complete(http, 1)
            ours_now = resident(process)
        total = ours.shares[0].total
        print(
            f"window, {ctx} tokens: llama-server {theirs / MIB:.0f} MiB; "
            f"Killcord {ours_now / MIB:.0f} MiB at first, "
            f"and {total / MIB:.0f} MiB ({total / theirs:.2f}x) of buffers in all, with {ours.slots} slots"
        )


def main(llama_server):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        for kind, shape in SHAPES.items():
            write_random_model(path, shape, quant="F32" if kind == "MoE" else "Q8_0")
            planned, used = planned_and_used(path)
            print(
                f"{kind}: planned {planned / MIB:.0f} MiB, used {used / MIB:.0f} MiB ({planned / used:.2f}x)"
            )
        write_random_model(path, "window-1b", quant="Q8_0")
        compare_windows(path, llama_server)
        write_random_model(path, "long-hybrid")
        with served([*KILLCORD, path]) as (http, _):
            began = time.monotonic()
            print(f"A prompt of {complete(http, 100_000)} tokens took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1])
