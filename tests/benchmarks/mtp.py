"""Killcord's guesses beside those of llama-server's `draft-mtp`, on random models with an MTP head.

uv run python tests/benchmarks/mtp.py LLAMA_SERVER
"""

import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
from wide import is_healthy

from killcord import Settings
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk, Inquiry
from killcord.testing.random_weights import write_random_model
from killcord.values.sequence import common_length
from killcord_load.options import new_seed

LENGTH, REPLY_TOKENS = 3, 400
MODELS = (("tiny-qwen35-mtp", False), ("tiny-qwen35-mtp", True), ("tiny-gemma4", True))


def peers_drafts(llama_server, path, head, prompt):
    """Its greedy reply, and each of its drafts, which it logs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [llama_server, "-m", path, "--port", str(port), "-np", "1", "-v", "--spec-type", "draft-mtp"]
    command += ["--spec-draft-n-max", str(LENGTH), *(["-md", head] if head else [])]
    url, log = f"http://127.0.0.1:{port}", path.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            with httpx.Client(timeout=120) as http:
                while process.poll() is None and not is_healthy(http, url):
                    time.sleep(0.05)
                body = {"prompt": prompt, "n_predict": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
                reply = http.post(f"{url}/completion", json=body | {"return_tokens": True}).json()["tokens"]
        finally:
            process.terminate()
    drafts = []
    for place, token in re.findall(
        r"draft candidate +0, pos +(\d+): +(\d+)", log.read_text(errors="replace")
    ):
        drafts += [[]] if place == "0" else []
        drafts[-1].append(int(token))
    return reply, drafts


def own_drafts(path, prompt, reply, peers):
    """At the places where the peer drafted."""
    tokens, at, drafts = np.array(prompt + reply, np.int32), len(prompt), []
    with closing(LlamaLoader(path).load(Settings(kv_tokens=2048), lambda progress: None)) as backend:
        backend.step([Chunk(0, 0, tokens[:at], 1, len(prompt))])
        for theirs in peers:
            drafts += (
                one.tokens
                for one in backend.propose([Inquiry(0, at, tokens[: at + 1], len(theirs), 0)], lambda: False)
            )
            right = common_length(tokens[at + 1 :], np.array(theirs, np.int32))
            backend.step([Chunk(0, at, tokens[at : at + 1 + right], 1, len(prompt))])
            at += 1 + right
    return drafts, at - len(prompt) - len(peers)


def main(llama_server):
    print(f"Seed {(seed := new_seed())}")
    prompt, differing = np.random.default_rng(seed).integers(97, 123, size=60).tolist(), 0
    for shape, head_apart in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            write_random_model(path := Path(folder, "model.gguf"), shape, head_apart=head_apart, seed=seed)
            reply, peers = peers_drafts(
                llama_server, path, head_apart and Path(folder, "mtp-model.gguf"), prompt
            )
            own, right = own_drafts(path, prompt, reply, peers)
        same = sum(ours == theirs for ours, theirs in zip(own, peers, strict=True))
        differing += len(peers) - same
        print(
            f"{shape}, head {'apart' if head_apart else 'inside'}: {same} of {len(peers)} drafts agree; "
            f"{right} of {sum(map(len, peers))} guesses are right"
        )
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
