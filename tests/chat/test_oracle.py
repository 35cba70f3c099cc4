"""What a template writes for a turn, the parser reads back and the grammar accepts."""

import pytest

from chat.families import KEEPS_REASONING, every_template
from chat.rig import ARGUMENTS, QUESTION, STRICT, TOOLS, accepts, call, calls_of, results, rig_of
from killcord import Message, Tool, UseTool

THOUGHT = "I should use get_weather.\n\nYes, a < b."


def turn_for(name, prose="", calls=None):
    several = rig_of(name).format.usual.between is not None
    calls = calls or (call(), call("get", {}, "toolu_02"))[: 2 if several else 1]
    return Message("assistant", prose, reasoning=THOUGHT if KEEPS_REASONING[name] else "", tool_calls=calls)


def options_for(name):
    return {"reasoning": True} if KEEPS_REASONING[name] else {}


@every_template
@pytest.mark.parametrize("prose", ["", "Let me look, señor."])
def test_a_turn_comes_back_as_it_was_written(name, prose):
    rig, turn, options = rig_of(name), turn_for(name, prose), options_for(name)
    text = rig.written(turn, **options)
    for reply in (text, rig.tokens(text)):
        choice = rig.read(reply, tools=TOOLS, **options)
        assert (choice.reasoning, choice.text) == (turn.reasoning, prose)
        assert calls_of(choice) == calls_of(turn)
        assert choice.finished.cause == "tool_calls"
        assert bool(choice.finished.usage.reasoning_tokens) == bool(turn.reasoning)


@every_template
def test_the_grammar_accepts_what_the_template_writes(name):
    rig, options = rig_of(name), options_for(name)
    text = rig.written(turn_for(name), **options)
    for tools in (STRICT, TOOLS):
        assert accepts(rig.grammar(tools=tools, tool_choice="required", **options), text)
    assert not accepts(rig.grammar(tools=STRICT, tool_choice=UseTool("get"), **options), text)
    with_prose = rig.written(turn_for(name, "One moment."), **options)
    assert not rig.generate(with_prose, tools=STRICT, **options).was_pushed
    assert not accepts(rig.grammar(tools=STRICT, tool_choice="required", **options), with_prose)


@every_template
def test_the_grammar_rejects_invalid_arguments(name):
    rig, options = rig_of(name), options_for(name)
    grammars = [rig.grammar(tools=tools, tool_choice="required", **options) for tools in (STRICT, TOOLS)]
    changes = [
        {"days": 10},
        {"days": "x"},
        {"unit": "feet"},
        {"code": "1" * 9},
        {"place": {"lat": "x"}},
        {"z": 1},
    ]
    for arguments in [{"city": "Rome"}, *(ARGUMENTS | change for change in changes)]:
        text = rig.written(turn_for(name, calls=(call(arguments=arguments),)), **options)
        assert not any(accepts(grammar, text) for grammar in grammars), arguments


@every_template
def test_each_prompt_extends_the_one_before_and_loses_nothing(name):
    rig, options = rig_of(name), options_for(name)
    messages = [Message("system", "Be brief."), QUESTION]
    before = rig.text(messages, tools=TOOLS, **options)
    for step in range(3):
        calls = (call(id_=f"a{step}"), call("get", {}, f"b{step}"))
        messages += [turn_for(name, f"Step {step}.", calls), *results(calls)]
        text = rig.text(messages, tools=TOOLS, **options)
        assert text.startswith(before) or name == "LFM2.5-Instruct"  # it keeps only the last reasoning
        before = text
    text = rig.text([*messages, Message("user", "Hurry.")], tools=TOOLS, **options)
    assert text.count("b, c") == 3
    for said in ("Be brief.", "Looks outside.", "Step 0.", "result of a0", "result of b2", "Hurry."):
        assert text.count(said) == 1, said


@every_template
def test_messages_begin_where_the_prompts_before_them_ended(name):
    rig, options = rig_of(name), options_for(name)
    # The question also occurs among the tools, and the result among the arguments.
    messages = [Message("user", "outside")]
    first = rig.prepare(messages, tools=TOOLS, **options).prompt
    messages += [turn_for(name, calls=(call(),)), Message("tool", "007", tool_call_id="toolu_01")]
    prompt = rig.prepare(messages, tools=TOOLS, **options).prompt
    user, assistant, result = (rig.tokenizer.decode(prompt.tokens[start:]) for start in prompt.message_starts)
    assert "Looks outside" not in user or "Llama-3.1" in name or "gemma-2" in name  # tools in the user's turn
    assert "get_weather" in assistant and "outside" not in assistant
    assert first.reply_start <= prompt.message_starts[1] <= len(first.tokens) + len("assistant")
    assert "007" in result and "kelvin" not in result


@every_template
def test_markers_typed_anywhere_stay_text(name):
    rig = rig_of(name)

    def markers_with(text, key):
        schema = {"properties": {key: {"type": [text], "description": text, key: [text]}}, "required": [key]}
        calls = (call(text, {key: [text, {key: text}], "plain": text}, text),)
        messages = [QUESTION, Message("assistant", "", reasoning=text, tool_calls=calls), *results(calls)]
        options = {"model_identity": text, "date_string": text}
        prompt = rig.prepare(messages, tools=[Tool("f", text, schema)], template_options=options).prompt
        return [token for token in prompt.tokens.tolist() if token > 255]

    typed = " ".join([*rig.markers, "<|im_end|>"])
    assert markers_with(typed, typed) == markers_with(typed, "|im_end|") == markers_with("harmless", "key")


@every_template
def test_reasoning_can_be_turned_off(name):
    rig = rig_of(name)
    thinking = rig.format.thinking
    text = rig.text(reasoning=False)
    if thinking and name != "LFM2.5-Instruct":  # whose model does not reason
        assert text.rstrip().endswith(thinking.close.strip())
        assert text != rig.text(reasoning=True)
    else:
        assert text == rig.text()
    assert rig.read(rig.format.answer + "Sunny.", reasoning=False).text == "Sunny."


@every_template
def test_a_prefill_is_continued(name):
    rig = rig_of(name)
    messages = [QUESTION, Message("assistant", "It is ")]
    assert rig.text(messages, continue_last=True).endswith(rig.format.answer + "It is ")
    choice = rig.read("\nsunny", messages, continue_last=True)
    assert (choice.reasoning, choice.text) == ("", "\nsunny")


@every_template
def test_schemas_that_templates_trip_over_still_reach_the_prompt(name):
    for key, part in (("description", {"type": "string"}), ("n", {"enum": [1], "default": 1})):
        schema = {"type": "object", "properties": {key: part | {"description": "Why."}}}
        assert "Why." in rig_of(name).text(tools=[Tool("f", "", schema)])
