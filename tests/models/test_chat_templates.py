"""A chat template that cannot write the user's message never makes a prompt."""

import subprocess

import pytest

import killcord
from killcord.testing import ScriptedBackend
from support.engines import HI, collect
from support.processes import REAL

ONLY_ROLES = "{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}"
ONLY_PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
NEEDS_SYSTEM = "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ("chatml\n", "not a name or a path: 'chatml'"),
        ("templates/qwen.jinja", "not a name or a path"),
        ("{# to do #}", "never writes the user's message"),
        ("<|user|>{prompt}<|assistant|>", "never writes the user's message"),
        (ONLY_ROLES, "never writes the user's message"),
        (ONLY_PARTS, "never writes the user's message"),
        (NEEDS_SYSTEM, "never writes the user's message"),
        ("{{ raise_exception('not today') }}", "not today"),
        ("{{ .Prompt }}", "not valid Jinja"),
    ],
)
def test_a_useless_setting_is_refused_with_the_cause(template, cause):
    with pytest.raises(killcord.InvalidSettings, match=f"^chat_template .*{cause}"):
        killcord.Settings(chat_template=template)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[-1].content | upper }}", "HI"),
        (NEEDS_SYSTEM + "{{ messages | tojson }}", '"Hi"'),
    ],
)
async def test_an_unusual_setting_that_writes_the_message_is_used(template, expected):
    async with killcord.open_engine(ScriptedBackend(), chat_template=template) as engine:
        chat = killcord.ChatRequest([{"role": "system", "content": "Obey."}, *HI])
        assert expected in await engine.render(chat)


def test_the_command_refuses_an_empty_file_before_any_download(tmp_path, hub):
    (empty := tmp_path / "empty.jinja").touch()
    command = [*REAL, "owner/repo", "--port", "0", "--chat-template", empty]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, hub.requests) == (1, [])
    assert "chat_template is empty" in ended.stderr


@pytest.mark.parametrize("template", ["chatml", " ", ONLY_PARTS])
async def test_a_models_own_useless_template_costs_only_its_chats(template):
    async with killcord.open_engine(ScriptedBackend("ok", chat_template=template)) as engine:
        with pytest.raises(killcord.InvalidRequest, match="never writes the user's message"):
            await collect(engine.chat(HI))
        assert (await collect(engine.complete("Hi"))).text == "ok"
    async with killcord.open_engine(ScriptedBackend(chat_template=template, dimensions=4)) as engine:
        assert len((await engine.embed(["Hi"])).vectors[0]) == 4


async def test_a_models_own_template_may_need_options():
    template = "{{ language.upper() }}: {{ messages[0].content }}"
    async with killcord.open_engine(ScriptedBackend(chat_template=template)) as engine:
        assert await engine.render(killcord.ChatRequest(HI, template_options={"language": "nl"})) == "NL: Hi"
