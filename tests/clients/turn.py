"""One turn of a real agent against the scripted model. Run only inside a fresh network namespace.

Usage: python -m clients.turn AGENT FOLDER_OF_PROGRAMS SCRATCH_FOLDER. Prints what happened, as JSON.
"""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import trio

from dialects.scripts import call, think, tool_backend
from support.serving import serving

NOTE = "the kettle is on"
THOUGHT = "I should read the note."
ANSWER = "The note has been read."
TASK = "What does note.txt say?"

CODEX_CONFIG = """
model = "local"
model_provider = "killcord"
model_context_window = 262144

[model_providers.killcord]
name = "Killcord"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "KILLCORD_API_KEY"
"""


def claude(url, home, note):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return ["-p", TASK], environment, call("Read", file_path=str(note))


def codex(url, home, note):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
    arguments = ["exec", "--skip-git-repo-check", TASK]
    return arguments, {"KILLCORD_API_KEY": "dummy"}, call("exec_command", cmd="cat note.txt")


AGENTS = {"claude": claude, "codex": codex}


async def take_turn(agent, program, home, note):
    requests = []

    def reply(prompt):
        requests.append({"prompt": prompt, "computed_so_far": backend.computed_tokens})
        return ANSWER if len(requests) > 1 else think(THOUGHT) + tool_call

    backend = tool_backend(reply, trained_ctx=2**18)
    async with serving(backend, ctx=2**18) as server:
        arguments, environment, tool_call = AGENTS[agent](server.url, home, note)
        path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        with trio.fail_after(120):
            done = await trio.run_process(
                [program, *arguments],
                env=environment | {"HOME": str(home), "PATH": path},
                cwd=note.parent,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
    output = {"stdout": done.stdout.decode(), "stderr": done.stderr.decode()}
    return output | {"status": done.returncode, "requests": requests}


def main(agent, programs, scratch):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this is not a network namespace with only loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home, note = Path(scratch, "home"), Path(scratch, "project/note.txt")
    home.mkdir()
    note.parent.mkdir()
    note.write_text(NOTE + "\n")
    print(json.dumps(trio.run(take_turn, agent, Path(programs, agent), home, note)))


if __name__ == "__main__":
    main(*sys.argv[1:])
