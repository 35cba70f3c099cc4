"""What is declared once shows everywhere, and no name stands for two things."""

import ast
import dataclasses
from collections import Counter
from fractions import Fraction
from pathlib import Path

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

import killcord
from killcord_server.cli import cli
from killcord_server.dialects.endpoints import ENDPOINTS
from killcord_server.flags import from_flags
from killcord_server.serve_command import serve
from killcord_server.settings import Limits
from support import serving

ROOT = Path(__file__).parents[1]
FLAGS = {name: parameter.default for name, parameter in serve.__signature__.parameters.items()}


def test_every_setting_is_a_flag_with_the_same_default_and_is_in_the_manual():
    assert (from_flags(killcord.Settings, FLAGS), from_flags(Limits, FLAGS)) == (
        killcord.Settings(),
        Limits(),
    )
    settings = {field.name for field in dataclasses.fields(killcord.Settings)}
    assert settings - {name.removeprefix("no_") for name in FLAGS} == {"observer", "on_progress"}
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("server.md", "fitting.md"))
    assert [name for name in FLAGS if f"--{name.replace('_', '-')}" not in manual] == ["models"]


def test_llama_servers_spellings_reach_the_settings(monkeypatch):
    def capture(_, models):
        served.extend(models)

    served = []
    monkeypatch.setattr("trio.run", capture)
    line = (
        "serve --dry-run -m a.gguf -hf b/c:Q8_0 -c 0 -ngl 99 -dev CUDA1 -ts 3,1 -sm row -ncmoe 7 "
        "-ot x{1,2}=CPU,y=CUDA1 -ub 1024 -lm mmap+mlock -ctk q8_0 -ctv q4_0 "
        "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768 -np 2 -fa on"
    )
    assert CliRunner().invoke(cli, line.split()).exit_code == 0
    (first, settings), (second, _) = served
    assert (first, second, settings.tensor_overrides) == (
        "a.gguf",
        "b/c:Q8_0",
        [("x{1,2}", "CPU"), ("y", "CUDA1")],
    )
    assert settings == killcord.Settings(
        gpu_layers=99,
        device="CUDA1",
        tensor_split="3,1",
        split_mode="row",
        cpu_moe_layers=7,
        override_tensor=settings.override_tensor,
        batch=1024,
        load_mode="mmap+mlock",
        slots=2,
        k_type="q8_0",
        v_type="q4_0",
        flash_attention=True,
        rope_scaling="yarn",
        rope_scale=4,
        yarn_orig_ctx=32768,
    )


def test_flags_that_are_spelt_unlike_their_settings_reach_them():
    settings = from_flags(killcord.Settings, FLAGS | {"no_drafts": True, "flash_attention": "off"})
    assert (settings.drafts, settings.flash_attention) == (False, False)
    with pytest.raises(killcord.KillcordError, match="--send-seconds is not valid"):
        from_flags(Limits, FLAGS | {"send_seconds": float("nan")})


@pytest.mark.parametrize("path", ENDPOINTS)
def test_every_api_takes_a_request_option_and_refuses_it_by_name(path):
    def read(**fields):
        return ENDPOINTS[path].read(msgspec.json.encode(serving.ENDPOINTS[path]("Hi") | fields)).requests[0]

    assert read(min_p=0.25).min_p == 0.25
    for wrong in ({"min_p": 2}, {"min_p": "low"}, {"ignore_eos": 1}, {"stop": {"a": 1}}, {"cache_salt": 1}):
        with pytest.raises(killcord.InvalidRequest) as refusal:
            read(**wrong)
        assert refusal.value.field == next(iter(wrong))


def test_numpys_numbers_serve_as_options():
    request = killcord.CompletionRequest(
        np.arange(3), max_tokens=np.int64(5), top_p=np.float64(0.5), logit_bias={np.int32(1): np.float32(2)}
    )
    assert (request.max_tokens, request.top_p, request.logit_bias) == (5, 0.5, {1: 2})


def test_no_two_classes_share_a_name():
    sources = [path for folder in ("engine", "app") for path in (ROOT / folder).rglob("*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_options_may_come_in_any_container_or_subclass():
    class Word(str):
        pass

    for stop in (np.array(["a"]), iter("a"), {"a": 1}.keys(), Word("a")):
        request = killcord.CompletionRequest(
            "xy", stop=stop, checkpoints=np.array([1, 2]), top_p=Fraction(1, 2)
        )
        assert (request.stop, request.checkpoints, request.top_p) == (("a",), (1, 2), 0.5)
    with pytest.raises(killcord.InvalidRequest, match="logit_bias"):
        killcord.CompletionRequest("x", logit_bias=np.zeros(3))
