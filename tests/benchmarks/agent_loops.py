"""One-tool loops through LangGraph and the OpenAI Agents SDK, at their defaults, on the held-out tasks.

Start Killcord, and then: uv run --no-project --with langchain --with langchain-openai --with openai-agents \\
    python tests/benchmarks/agent_loops.py URL langgraph|agents [REPEATS]
"""

import asyncio
import inspect
import json
import os
import re
import sys
from collections import Counter
from typing import Literal

from tool_tasks import HELD_OUT

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list[str]}


def function_of(task):
    """The task's one tool as the Python function that a user of either library would write."""
    spec = next(tool["function"] for tool in task.tools if tool["function"]["name"] == task.calls[0][0])
    schema = spec["parameters"]

    def function(**_):
        return task.result

    parts = {key: schema["properties"][key] for key in schema["required"]}
    types = {
        key: Literal[*part["enum"]] if "enum" in part else _TYPES[part["type"]] for key, part in parts.items()
    }
    function.__name__, function.__doc__, function.__annotations__ = spec["name"], spec["description"], types
    function.__signature__ = inspect.Signature(
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, annotation=kind) for key, kind in types.items()
    )
    return function


async def langgraph(function, question):
    """Gives the answer, and the keys of each call."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="local"), [function])
    # Gives up after ten turns, as the other does by default.
    state = await agent.ainvoke({"messages": [("user", question)]}, {"recursion_limit": 20})
    calls = [call["args"] for message in state["messages"] for call in getattr(message, "tool_calls", ())]
    return state["messages"][-1].text, calls


async def agents(function, question):
    from agents import Agent, Runner, ToolCallItem, function_tool

    result = await Runner.run(Agent("Assistant", model="local", tools=[function_tool(function)]), question)
    calls = [
        json.loads(item.raw_item.arguments) for item in result.new_items if isinstance(item, ToolCallItem)
    ]
    return result.final_output, calls


async def loop(run, task, counts, limit):
    function = function_of(task)
    async with limit:
        try:
            answer, calls = await run(function, task.question)
        except Exception as error:  # such as a loop that never ends
            answer, calls = "", []
            print(task.question, repr(error))
    has_answered = bool(calls and answer.strip()) and "<tool_" not in answer and '"arguments"' not in answer
    is_right = has_answered and bool(re.search(task.answer, answer, re.IGNORECASE))
    counts.update({"loops": 1, "with a call and then an answer": has_answered, "right answers": is_right})
    counts.update({"without a call": bool(answer) and not calls, "calls": len(calls)})
    counts["calls that lack a required key"] += sum(
        bool(function.__annotations__.keys() - one) for one in calls
    )
    if not is_right:
        print(task.question, calls, repr(answer[:200]))


async def main(url, client, repeats="1"):
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="none", OPENAI_AGENTS_DISABLE_TRACING="1")
    os.environ.update(LANGSMITH_TRACING="false")
    run, counts, limit = {"langgraph": langgraph, "agents": agents}[client], Counter(), asyncio.Semaphore(4)
    await asyncio.gather(*(loop(run, task, counts, limit) for task in HELD_OUT * int(repeats) if task.result))
    print(dict(counts))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
