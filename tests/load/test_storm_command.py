"""`killcord storm` as a user calls it, and the API key of both commands."""

import inspect
import json
import re
from functools import partial

import pytest
import trio
import typer
from typer.testing import CliRunner

from killcord import KillcordError
from killcord_load.options import KEY_VARIABLE
from killcord_load.storm import StormPlan
from killcord_server.load.bench import bench
from killcord_server.load.storm import CHECK_FAILED, storm
from load.mocks import listening, plan_for, response
from load.storm_mocks import BRIEF, LEAVER_TOKENS, Slotted

OPTIONS = [word for name, value in BRIEF.items() for word in ("--" + name.replace("_", "-"), value)]
KEY = "sk-s3cret=="
HOSTILE = "<script>alert(1)</script>\x1b[2J[bold]"


def call(command, *arguments, key=None):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "300", KEY_VARIABLE: key})


async def call_beside(*arguments, **options):
    return await trio.to_thread.run_sync(partial(call, *arguments, **options))


async def test_a_passed_storm_is_shown_and_written(tmp_path):
    results, page = tmp_path / "storm.json", tmp_path / "storm.html"
    async with Slotted().serve() as url:
        done = await call_beside(storm, url, *OPTIONS, "--hangups", 8, "--json", results, "--html", page)
    report = json.loads(results.read_text())
    assert (done.exit_code, report["passed"], report["hangups"], report["seed"]) == (0, True, 8, 1)
    assert done.stdout.endswith("Passed\n")
    assert "Skipped h2-reset" in done.stdout
    assert "settling: 8 hang-ups" in done.stderr
    assert page.read_text().count("<svg") == 4
    assert not re.search(r"src=|href=|url\(|@import", page.read_text())


async def test_a_failed_storm_has_its_own_status_and_a_servers_words_stay_text(tmp_path):
    class Rude(Slotted):
        refused = False

        async def answer(self, path, body, stream):
            if path == "/v1/models":
                return await stream.send_all(response(json.dumps({"data": [{"id": HOSTILE}]}).encode()))
            if body and body["max_tokens"] != LEAVER_TOKENS and self.endings.total() and not self.refused:
                self.refused = True
                head = f"HTTP/1.1 429 -\r\nX-Echo: {KEY}\r\n\r\n"
                return await stream.send_all(f"{head}{HOSTILE} {KEY}".encode())
            return await super().answer(path, body, stream)

    results, page = tmp_path / "storm.json", tmp_path / "storm.html"
    options = [*OPTIONS, "--hangups", 4, "--moments", "stream", "--json", results, "--html", page]
    async with Rude().serve() as url:
        done = await call_beside(storm, url, *options, key=KEY)
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (CHECK_FAILED, "Failed: patient requests")
    assert done.stdout.count("<script>alert(1)</script> [2J[bold]") == 2
    assert page.read_text().count("&lt;script&gt;") == 2
    assert "<script" not in page.read_text()
    assert json.loads(results.read_text())["failures"][0]["headers"] == {"x-echo": "[key]"}
    assert KEY not in done.output + page.read_text() + results.read_text()


@pytest.mark.parametrize(
    ("command", "options", "header"),
    [
        (storm, ["--api-key", KEY], f"authorization: Bearer {KEY}"),
        (storm, ["--api", "anthropic", "--api-key", KEY], f"x-api-key: {KEY}"),
        (bench, ["--api-key", KEY], f"authorization: Bearer {KEY}"),
        (bench, [], f"authorization: Bearer {KEY}"),
    ],
)
async def test_the_key_is_sent_and_never_shown(command, options, header):
    heads = []

    async def refuse(path, body, stream):
        await stream.send_all(response(f"{KEY} is wrong".encode(), 401))

    async with listening(refuse, heads=heads) as url:
        done = await call_beside(command, url, *options, key=None if options else KEY)
    assert [header in head for head in heads] == [True, True]
    assert str(done.exception).endswith("HTTP 401: [key] is wrong")


def test_in_a_race_a_key_goes_to_one_server_only():
    urls = ["a=http://127.0.0.1:1", "b=http://127.0.0.1:2"]
    plan = plan_for(urls, api_keys=[f"b={KEY}"])
    assert [target.api_key for target in plan.targets] == [None, KEY]
    with pytest.raises(KillcordError, match="needs LABEL=KEY") as refusal:
        plan_for(urls, api_keys=[KEY])
    assert "s3cret" not in repr(plan) + str(refusal.value) + repr(
        StormPlan("http://127.0.0.1:1", api_key=KEY)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("URL", "cannot connect to http://127.0.0.1:"),
        ("localhost:8080", "not a URL such as"),
        ("URL --ways fin,slam", "ways must be among fin, rst"),
        ("URL --moments never", "moments must be among queued, prefill"),
        ("URL --rate nan", "rate must be from"),
        ("URL --seconds inf", "seconds must be from"),
        ("URL --hangups 0", "hangups must be from 1"),
        ("URL --fields [1]", "--fields needs a JSON object"),
        ("URL --api-key s3cret\x07", "printable ASCII"),
        ("URL --html no/such/folder.html", "cannot write no/such/folder.html"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, closed_url):
    error = call(storm, *arguments.replace("URL", closed_url).split()).exception
    assert isinstance(error, KillcordError)
    assert message in str(error)
    assert str(error).isprintable()
    assert "s3cret" not in str(error)


def test_there_is_no_default_target():
    assert call(storm).exit_code == 2


def test_the_command_has_the_librarys_defaults(closed_url):
    plan = StormPlan(closed_url)
    defaults = {name: parameter.default for name, parameter in inspect.signature(storm).parameters.items()}
    assert [defaults.pop("moments"), defaults.pop("ways")] == [",".join(plan.moments), ",".join(plan.ways)]
    shared = defaults.keys() - {"url", "fields", "seed", "status", "json", "html"}
    assert {name: defaults[name] for name in shared} == {name: getattr(plan, name) for name in shared}


async def test_the_documented_import_runs_a_storm():
    from killcord_server.load.storm import StormPlan, run_storm

    async with Slotted().serve() as url:
        report = await run_storm(StormPlan(url, hangups=2, **BRIEF), on_progress=print)
    assert (report.hangups, report.failures) == (2, [])


async def test_flags_that_are_not_plain_values_reach_the_plan(tmp_path):
    peer, results = Slotted(), tmp_path / "storm.json"
    flags = ["--no-status", "--fields", '{"model": "mine"}', "--moments", "stream, upload", "--ways", "rst"]
    async with peer.serve() as url:
        await call_beside(storm, url, *OPTIONS, *flags, "--hangups", 2, "--json", results)
    report = json.loads(results.read_text())
    assert [(kind["moment"], kind["way"]) for kind in report["kinds"]] == [
        ("stream", "rst"),
        ("upload", "rst"),
    ]
    assert (report["model"], {point["load"] for point in report["timeline"]}) == ("mine", {None})
