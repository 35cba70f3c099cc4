"""How well a model uses tools through a server's chat completions, and what offering tools costs prose.

Start Killcord or llama-server, and then: uv run python tests/benchmarks/tool_use.py URL tasks|tuning|prose
For `prose`, start it with --no-drafts: the replies repeat, and would be guessed.
"""

import argparse
import json
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations

import httpx
from tool_tasks import HELD_OUT, TOOLS, TUNING

ROUNDS, TOKENS = 15, 48


def ask(client, messages, **options):
    response = client.post("/v1/chat/completions", json={"messages": messages, "temperature": 0} | options)
    return response.raise_for_status().json()


def is_like(given, wanted):
    """A string may have other capitals, or more around it, such as a plural's ending."""
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(is_like, given, wanted))
    return wanted.lower() in str(given).lower() if isinstance(wanted, str) else given == wanted


def are_right(calls, wanted):
    def fits(call, one):
        return call[0] == one[0] and all(is_like(call[1].get(key), value) for key, value in one[1].items())

    return len(calls) == len(wanted) and any(all(map(fits, calls, order)) for order in permutations(wanted))


def attempt(client, task):
    """What it got right, of what applies, and its replies."""
    messages = [{"role": "user", "content": task.question}]

    def turn():
        messages.append(ask(client, messages, tools=task.tools, max_tokens=120)["choices"][0]["message"])
        return messages[-1].get("tool_calls") or []

    made = turn()
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in made]
    required = {tool["function"]["name"]: tool["function"]["parameters"]["required"] for tool in task.tools}
    marks = {"right calls" if task.calls else "no needless call": are_right(calls, task.calls)}
    if calls:
        marks["required keys"] = all(
            name in required and set(required[name]) <= set(given) for name, given in calls
        )
    if made and task.result:
        messages += ({"role": "tool", "tool_call_id": call["id"], "content": task.result} for call in made)
        made = turn()
    if task.answer:
        text = messages[-1].get("content") or ""
        is_answer = not made and "<tool_" not in text and (bool(calls) or not task.result)
        kind = "answers from a result" if task.result else "plain answers"
        marks[kind] = is_answer and bool(re.search(task.answer, text, re.IGNORECASE))
    return marks | {"whole tasks": all(marks.values())}, messages[1:]


def score(client, tasks, verbose):
    right, tried = Counter(), Counter()
    with ThreadPoolExecutor(4) as threads:
        for task, (marks, replies) in zip(tasks, threads.map(partial(attempt, client), tasks), strict=True):
            right.update(name for name, is_right in marks.items() if is_right)
            tried.update(marks.keys())
            if verbose and not marks["whole tasks"]:
                shown = [
                    (m.get("content"), [c["function"] for c in m.get("tool_calls") or []]) for m in replies
                ]
                print(task.question, shown)
    print(", ".join(f"{name}: {right[name]} of {count}" for name, count in sorted(tried.items())))


def prose(client):
    """A longer prompt slows any reply, so one request has the tools' text as its system message."""
    more = [
        {"type": "function", "function": tool["function"] | {"name": tool["function"]["name"] + "_again"}}
        for tool in TOOLS
    ]
    tools = [*TOOLS, *more][:20]
    question = [{"role": "user", "content": "Write a long story about a lighthouse."}]
    prompt = client.post("/apply-template", json={"messages": question, "tools": tools}).json()["prompt"]
    question.append({"role": "assistant", "content": "Once upon a time,"})  # so that it calls nothing
    system = re.search(r"(?s)system\n(.*?)<\|im_end\|>", prompt)[1]
    requests = {
        "20 tools": {"messages": question, "tools": tools},
        "their text": {"messages": [{"role": "system", "content": system}, *question]},
        "neither": {"messages": question},
    }
    seconds, sizes = {name: [] for name in requests}, {}
    for number in range(ROUNDS + 1):  # The first fills the cache.
        for name in sorted(requests, reverse=number % 2):
            began = time.perf_counter()
            reply = ask(client, **requests[name], max_tokens=TOKENS, continue_final_message=True)
            seconds[name].append(time.perf_counter() - began)
            assert reply["usage"]["completion_tokens"] == TOKENS, reply
            assert not reply["choices"][0]["message"].get("tool_calls"), reply
            sizes[name] = reply["usage"]["prompt_tokens"]
    for name, times in seconds.items():
        ratios = [offered / other for offered, other in zip(seconds["20 tools"], times, strict=True)][1:]
        print(
            f"{name}: {sizes[name]} tokens of prompt, {statistics.median(times[1:]):.3f} s; 20 tools take "
            f"{statistics.median(ratios):.3f} times that ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("what", choices=["tasks", "tuning", "prose"])
    parser.add_argument("--verbose", action="store_true", help="show the replies that are wrong")
    options = parser.parse_args()
    with httpx.Client(base_url=options.url, timeout=600) as client:
        if options.what == "prose":
            prose(client)
        else:
            score(client, TUNING if options.what == "tuning" else HELD_OUT, options.verbose)
