"""`killcord bench` as a user calls it."""

import json
import subprocess
import sys

import pytest
import trio
import typer
from typer.testing import CliRunner

from killcord import KillcordError
from killcord_load.bench.workloads import WORKLOADS
from killcord_server.load.bench import bench
from load.mocks import VARIANT_OPTIONS, Peer, plan_for


def call(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "400"})


async def test_a_run_shows_its_results_and_then_fails_if_a_check_did(tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = ["-w", "single", "--repeats", 1, "--json", results, "--chart", chart]
    async with Peer().serve() as good, Peer(most_tokens=150).serve() as short:
        done = await trio.to_thread.run_sync(call, f"good={good}", f"short={short}", *options)
    report = json.loads(results.read_text())
    cells = report["workloads"]["single"]["cells"]
    assert (cells["good"]["ratio"], cells["short"]["miss"]["kind"]) == (1, "failed")
    assert f"Seed {report['seed']}" in done.stdout
    assert "[1/1] single on good: " in done.stderr
    assert chart.read_text().startswith("<svg")
    assert str(done.exception) == "1 of 2 measurements failed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("URL", "cannot connect to http://127.0.0.1:"),
        ("localhost:8080", "not a URL such as"),
        ("http://127.0.0.1:port", "not a URL"),
        ("http://me:secret@127.0.0.1:1", "must not have a user"),
        ("a=URL b=URL/v1", "named twice"),
        ("a=URL a=URL/other", "two servers have the label a"),
        ("URL -w single,sprint", "no workload 'sprint'; choose from single, crowd"),
        ("URL -w agent-hybrid", "needs --hybrid"),
        ("URL -w chat", "chat needs --large"),
        ("URL -w chat-draft --large URL", "chat-draft needs --large-draft"),
        ("URL -w window-copy", "window-copy needs --window"),
        ("URL -w restart", "restart needs --restart"),
        ("a=URL b=URL/other --small-pool a=URL --small-pool b=URL", "named twice"),
        ("a=URL b=URL/other --restart secret", "--restart needs LABEL=COMMAND"),
        ("a=URL b=URL/other --hybrid URL", "--hybrid needs one of the labels a, b"),
        ("a=URL --baseline b", "--baseline needs one of the labels a"),
        ("URL --fields [1]", "--fields needs a JSON object"),
        ("URL --timeout 0", "--timeout must be"),
        ("URL --json no/such/folder.json", "cannot write no/such/folder.json"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, closed_url):
    error = call(*arguments.replace("URL", closed_url).split()).exception
    assert isinstance(error, KillcordError)
    assert message in str(error)
    assert "\n" not in str(error)
    assert "secret" not in str(error)


def test_there_is_no_default_target():
    assert call().exit_code == 2


def test_all_workloads_are_the_default_and_are_named_in_the_help(closed_url):
    every = {name: [closed_url] for name in VARIANT_OPTIONS}
    assert len(plan_for([closed_url], **every, restarts=["true"]).workloads) == 23
    plain = set(plan_for([closed_url]).workloads)
    hybrid = set(plan_for([closed_url], hybrids=[closed_url]).workloads)
    assert hybrid - plain == {"agent-hybrid", "hybrid-copy"}
    assert set(WORKLOADS) - hybrid == {
        *("chat", "edit", "prompt", "team", "team-hybrid", "restart"),
        *("window-copy", "extract", "chat-draft"),
    }
    assert ", ".join(WORKLOADS) in call("--help").stdout


def test_serve_does_not_pay_for_importing_the_load_tools():
    code = (
        "import atexit, sys; from killcord_server import cli\n"
        "atexit.register(lambda: print(*sys.modules)); cli.main()"
    )
    command = [sys.executable, "-c", code, "serve", "--help"]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "killcord_server.cli" in words
    assert [name for name in words if name.startswith(("killcord_load", "killcord_server.load."))] == []


def test_the_help_lists_every_command():
    command = [sys.executable, "-m", "killcord_server", "--help"]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {"serve", "bench", "storm"} <= set(words)
