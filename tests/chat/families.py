"""A small template of our own for each kind of format, and the real ones where they are at hand.

Nothing here is taken from what Killcord learns, or the tests would only show that it equals itself.
"""

from pathlib import Path

import pytest

from killcord.testing.vocabulary import CHATML, TOOL_TEMPLATE

_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_PAIRS = "{% for k, v in c.function.arguments | items %}"
_BARE = "{{ v if v is string else v | tojson }}"
_QUOTED = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro value(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}"
    "{% for k, x in v | items %}<|x|><{{ k }}>{{ value(x) }}<|x|></{{ k }}>{% endfor %}"
    "{% elif v is sequence %}{% for x in v %}<|x|><item>{{ value(x) }}<|x|></item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _template(call, think=None, *, before="", between="", after="", text="{{ m.content }}", top="", check=""):
    thought = (
        think and "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(think) + "{% endif %}"
    )
    return (
        top + "{% if tools %}<|im_start|>tools: {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}" + check + (thought or "")
        + "{% if m.role == 'assistant' %}" + text + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{{ '" + between + "' if not loop.first }}" + call + "{% endfor %}" + after + "{% endif %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    )  # fmt: skip


_THINK = ("<think>", "</think>")
_ONE_CALL = "{{ raise_exception('one call at a time') if m.tool_calls and m.tool_calls | length > 1 }}"
_NEXT = "<|end|><|start|>assistant"

OWN = {
    "Hermes": TOOL_TEMPLATE,
    "generic": CHATML,
    "Qwen XML": _template(
        f"<tool_call>\n<function={_NAME}>\n{_PAIRS}<parameter={{{{ k }}}}>\n{_BARE}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>",
        _THINK,
        between="\n",
    ),
    "GLM": _template(
        f"<tool_call>{_NAME}{_PAIRS}<arg_key>{{{{ k }}}}</arg_key><arg_value>{_BARE}</arg_value>"
        "{% endfor %}</tool_call>",
        _THINK,
    ),
    "Harmony": _template(
        f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}",
        ("<|channel|>analysis<|message|>", _NEXT),
        text="{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        check=_ONE_CALL,
    ),
    "Gemma 4": _template(
        f"<|tool_call>call:{_NAME}{{{{ value(c.function.arguments) }}}}<tool_call|>",
        ("<|channel>thought\n", "\n<channel|>"),
        top=_QUOTED,
    ),
    "DeepSeek": _template(
        f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
        _THINK,
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
    "DeepSeek R1": _template(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\n```json\n{_JSON}\n```<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        between="\n",
        after="<｜tool▁calls▁end｜>",
    ),
    "LFM2": _template(
        f"{_NAME}({_PAIRS}{{{{ k }}}}={{{{ v | tojson }}}}{{{{ ', ' if not loop.last }}}}{{% endfor %}})",
        top="List of tools: ",
        before="<|tool_call_start|>[",
        between=", ",
        after="]<|tool_call_end|>",
    ),
    "Mistral with ids": _template(
        f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}"
        "{{ raise_exception('an id has nine characters') if c.id | length != 9 }}"
    ),
    "Mistral": _template(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", ("[THINK]", "[/THINK]")),
    "Mistral list": _template(
        f'{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ c.id }}}}"}}',
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
    ),
    "nested tags": _template(
        f'<invoke name="{_NAME}">{{{{ value(c.function.arguments) }}}}</invoke>',
        top=_NESTED,
        before="<calls>",
        after="</calls>",
    ),
    "Python": _template(
        f"{_NAME}({_PAIRS}{{{{ k }}}}={{{{ ([v] | string)[1:-1] }}}}"
        f"{{{{ ', ' if not loop.last }}}}{{% endfor %}})",
        before="<|call_start|>[",
        between=", ",
        after="]<|call_end|>",
    ),
    "Llama 3": _template(
        f'{{"name": "{_NAME}", "parameters": {_JSON}}}',
        text="{{ m.content if not m.tool_calls }}",
        top="<|start_header_id|>ipython",
        check=_ONE_CALL,
    ),
}

# Whether each writes back the reasoning of a turn with calls.
REAL = {
    "GLM-4.7-Flash": True,
    "HuggingFaceTB-SmolLM3-3B": True,
    "LFM2.5-Instruct": True,
    "Mistral-Small-3.2-24B-Instruct-2506": False,
    "Qwen-Qwen2.5-7B-Instruct": False,
    "Qwen-Qwen3-0.6B": True,
    "Qwen3-Coder": False,
    "Qwen3.5-4B": True,
    "deepseek-ai-DeepSeek-V3.1": False,
    "google-gemma-2-2b-it": False,
    "google-gemma-4-31B-it": True,
    "meta-llama-Llama-3.1-8B-Instruct": False,
    "microsoft-Phi-3.5-mini-instruct": False,
    "mistralai-Ministral-3-14B-Reasoning-2512": True,
    "openai-gpt-oss-120b": True,
}
REASONING = ["Hermes", "Qwen XML", "GLM", "Harmony", "Gemma 4", "DeepSeek", "Mistral"]
KEEPS_REASONING = {name: name in REASONING for name in OWN} | REAL
_FOLDER = Path(__file__).parents[3] / "shared" / "templates"
_PATHS = {path.stem: path for path in sorted(_FOLDER.rglob("*.jinja"))}
all_real_templates = pytest.mark.parametrize("name", _PATHS or REAL)
every_template = pytest.mark.parametrize("name", KEEPS_REASONING)
own_templates = pytest.mark.parametrize("name", OWN)


def source_of(name):
    if name not in OWN and not _PATHS:
        pytest.skip("../shared/templates is absent")
    return OWN.get(name) or _PATHS[name].read_text(encoding="utf-8")
