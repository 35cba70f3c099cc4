"""Times parsing and preparation: `PYTHONPATH=tests python tests/chat/measure.py`."""

import time

from chat.families import OWN
from chat.rig import SCHEMA, TOOLS, Rig, call
from killcord import Message, Tool

LINE = 'print("a < b", x[1])  # é\n'


def seconds(work, *arguments, **options):
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def in_fours(rig, text):
    data = text.encode()
    return [rig.tokenizer.token_for(data[at : at + 4]) for at in range(0, len(data), 4)]


for name in ("Hermes", "Qwen XML", "Gemma 4", "LFM2"):
    rig, times = Rig(OWN[name]), []
    for size in (10**5, 10**6):
        made = call(arguments={"city": LINE * (size // len(LINE.encode()))})
        tokens = in_fours(rig, rig.written(Message("assistant", "", tool_calls=(made,))))
        times.append(seconds(rig.read, tokens, tools=TOOLS))
    tools = [Tool(f"f{n}", "Does a thing. " * 250, SCHEMA | {"title": str(n)}, True) for n in range(20)]
    preparing = 1000 * seconds(rig.prepare, tools=tools)
    print(f"{name}: 100 KB {times[0]:.2f} s, 1 MB {times[1]:.2f} s; 20 tools {preparing:.0f} ms")

for name in ("generic", "Hermes"):
    rig = Rig(OWN[name])
    tokens = in_fours(rig, LINE * 10_000)
    print(f"plain answer, {name}: {1e6 * seconds(rig.read, tokens) / len(tokens):.1f} µs a token")
