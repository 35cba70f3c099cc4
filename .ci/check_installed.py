"""Start the given `killcord` command, and ask it one question while 15 other streams run."""

import json
import subprocess
import sys
import urllib.request
from contextlib import ExitStack

import openai


def check(url):
    client = openai.OpenAI(base_url=url + "/v1", api_key="none")

    def ask(question, **options):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(model="any", messages=messages, stream=True, **options)

    with ExitStack() as others:
        for index in range(15):
            others.enter_context(
                ask(f"Write story {index}.", max_tokens=1500, extra_body={"ignore_eos": True})
            )
        chunks = ask("What is the capital of France?", temperature=0)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        with urllib.request.urlopen(url + "/status") as response:
            running = json.load(response)["running"]
    print(f"Beside {running} other streams: {answer}")
    assert (running, answer) == (15, "The capital of France is Paris.")


with subprocess.Popen([*sys.argv[1:], "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
    try:
        check(next(line for line in server.stdout if line.startswith("Serving on")).split()[2])
    finally:
        server.terminate()
