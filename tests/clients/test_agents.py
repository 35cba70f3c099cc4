"""The released Claude Code and Codex CLI, cut off from any network. Opt-in: see docs/clients.md."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clients.turn import AGENTS, ANSWER, NOTE, THOUGHT

PROGRAMS = os.environ.get("KILLCORD_TEST_AGENTS")


@pytest.mark.skipif(not PROGRAMS, reason="KILLCORD_TEST_AGENTS does not name the agents' folder")
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_calls_a_tool_and_its_second_request_reuses_the_first(agent, tmp_path):
    isolated = ["unshare", "--net"] + (["--map-root-user"] if os.getuid() else [])
    done = subprocess.run(
        [*isolated, sys.executable, "-m", "clients.turn", agent, Path(PROGRAMS).resolve(), tmp_path],
        env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        check=True,
    )
    turn = json.loads(done.stdout)
    assert (turn["status"], turn["stdout"].strip()) == (0, ANSWER), turn["stderr"]
    first, second = turn["requests"]
    assert second["prompt"].startswith(first["prompt"])
    added = second["prompt"].removeprefix(first["prompt"])
    assert THOUGHT in added
    assert NOTE in added
    computed = second["computed_so_far"] - first["computed_so_far"]
    print(f"{agent}: {first['computed_so_far']} tokens for the first prompt, {computed} more for the second")
    assert computed < 2 * len(added) < len(first["prompt"]) / 4
