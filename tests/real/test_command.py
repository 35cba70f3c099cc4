"""`killcord serve` as a process."""

import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from support.engines import user
from support.reference import MODEL
from support.serving import CHAT

SERVE = [sys.executable, "-m", "killcord_server", "serve"]


def test_the_default_model_starts_offline_from_variables_and_stops_on_ctrl_c(smollm, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}\r\n{{ m.content }}{% endfor %}\r\n", encoding="utf-8-sig")
    variables = {"KILLCORD_PORT": "0", "KILLCORD_SLOTS": "3", "KILLCORD_CHAT_TEMPLATE": str(template)}
    environment = os.environ | variables | {"HF_HUB_OFFLINE": "1"}
    command = [*SERVE, "--kv-tokens", "1024", "--kv-type", "q8_0", "--threads", "1"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            banner = ""
            while "Serving on" not in banner:
                banner += process.stdout.readline() or pytest.fail(process.stderr.read())
            url = banner.partition("Serving on ")[2].split()[0]
            reply = httpx.post(
                url + CHAT, json={"messages": user("Hello"), "max_tokens": 2}, timeout=60
            ).json()
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    for expected in ("stronger", "3 slots", "1 threads", "q8_0 KV", "up to 1024 tokens", "http://127.0.0.1:"):
        assert expected in banner
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == (MODEL, 1)
    assert process.returncode == 0
    assert "outcome=finished" in log
    assert "Traceback" not in log


def complaint(*arguments):
    done = subprocess.run(
        [*SERVE, "--port", "0", *map(str, arguments)], capture_output=True, text=True, timeout=60
    )
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith("Loading ")]
    assert done.returncode == 1
    assert line.startswith("killcord: ")
    return line


@pytest.mark.parametrize("size", [2, 100, 100_000, 10_000_000])
def test_a_cut_off_file_gives_one_line(smollm, tmp_path, size):
    cut = tmp_path / "cut.gguf"
    with smollm.open("rb") as whole:
        cut.write_bytes(whole.read(size))
    assert "cut.gguf" in complaint(cut)


def test_other_mistakes_give_one_line(smollm, tmp_path):
    assert "missing.gguf" in complaint(tmp_path / "missing.gguf")
    assert "slots" in complaint(smollm, "--slots", "0")
    assert "pool of 16000000 tokens" in complaint(smollm, "--kv-tokens", "16000000")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in complaint(smollm, "--port", taken.getsockname()[1])


def test_ctrl_c_during_the_load_ends_it_without_a_traceback(smollm):
    with subprocess.Popen([*SERVE, str(smollm), "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().startswith("Loading")
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode in (0, 130)  # 0 if the load was quicker than the signal
