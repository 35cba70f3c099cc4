"""Forced calls from a real model whose template knows nothing of tools."""

import jsonschema

from dialects.apis import CITY, WEATHER, every_api, speaking
from support.engines import HI, user

GREEDY = {"temperature": 0}


@every_api
async def test_a_forced_call_and_its_result_round_trip(kind, smollm):
    asked = {"extra": GREEDY, "tools": [WEATHER], "parallel": False, "think": False, "limit": 100}
    async with speaking(kind, smollm, slots=2, ctx=2048) as api:
        turns = user("Do not call any tool. Just tell me a joke about Oslo.")
        forced = await api.ask(turns, True, choice="weather", **asked)
        required = await api.ask(HI, choice="required", **asked)
        turns = [*turns, *forced.turns, *api.results(forced, "It is raining.")]
        again = await api.ask(turns, choice="weather", **asked)
        after = await api.ask(turns, True, choice="none", **asked | {"limit": 16})
    for answer in (forced, required, again):
        ((name, arguments),) = answer.calls
        assert (name, answer.ending) == ("weather", "tool_calls")
        jsonschema.validate(arguments, CITY)
    assert (bool(after.text), after.calls) == (True, [])
    assert again.prompt_tokens > forced.prompt_tokens + forced.completion_tokens
    assert again.cached_tokens >= forced.prompt_tokens
