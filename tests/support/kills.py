"""Kills an engine while it writes its cache. As a program, `kills.py FOLDER SEED` is that engine."""

import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import trio

import killcord
from killcord.runtime import disk
from killcord.testing import ScriptedBackend


def prompt(seed, number):
    return "".join(random.Random(f"{seed % 7}/{number}").choices("abcdefgh ", k=1500))


async def reply(engine, text):
    async with engine.complete(text, max_tokens=8) as answer:
        return await answer.collect()


def kill_while_writing(folder, seed):
    """Gives how many tokens the next engine found, having checked its replies against cold ones."""

    async def check():
        cached = 0
        async with (
            killcord.open_engine(ScriptedBackend(memory=kind(seed)), cache_dir=folder) as warm,
            killcord.open_engine(ScriptedBackend(memory=kind(seed))) as cold,
        ):
            for text in (prompt(seed, number) for number in range(seed, seed + 6)):
                result = await reply(warm, text)
                assert result.text == (await reply(cold, text)).text
                cached += result.usage.cached_tokens
        return cached

    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder, str(seed)], stdout=subprocess.PIPE
    ) as engine:
        assert engine.stdout.readline()
        engine.kill()
    return trio.run(check)


def kind(seed):
    return ["attention", "recurrent"][seed % 2]


async def _write_until_killed(folder, seed):
    def slowly(*arguments, open_file=os.fdopen):
        file = open_file(*arguments, buffering=0)
        if next(files) == doomed:
            file.writelines = lambda parts: cut_short(file, b"".join(parts))
        return file

    def cut_short(file, data):
        file.write(data[: chance.randrange(len(data) + 1)])
        print("writing", flush=True)
        time.sleep(60)

    chance = random.Random(seed)
    files, doomed = itertools.count(), chance.randrange(30)
    disk.os.fdopen = slowly
    async with killcord.open_engine(ScriptedBackend(memory=kind(seed)), cache_dir=folder) as engine:
        for number in range(seed, seed + 200):
            await reply(engine, prompt(seed, number))


if __name__ == "__main__":
    trio.run(_write_until_killed, Path(sys.argv[1]), int(sys.argv[2]))
