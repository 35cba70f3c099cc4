"""What has been heard of one reply, and when. It can be read while the reply runs, or after a hang-up."""

from dataclasses import replace

import trio

from killcord_load.client.errors import RequestFailed
from killcord_load.client.values import Part, Usage


class Transcript:
    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.text = ""
        self.text_times: list[float] = []  # not a count of tokens: one part can hold several
        self.finished = False
        self.usage: Usage | None = None
        self._more_text = trio.Event()

    def add(self, part: Part) -> None:
        self.finished |= part.finished
        if part.usage and self.usage and not part.usage.prompt_tokens:  # Anthropic tells the prompt's first
            self.usage = replace(self.usage, completion_tokens=part.usage.completion_tokens)
        else:
            self.usage = part.usage or self.usage
        if part.text:
            self.text += part.text
            self.text_times.append(trio.current_time())
            self._more_text.set()
            self._more_text = trio.Event()

    async def next_text(self) -> None:
        await self._more_text.wait()

    def reported_usage(self) -> Usage:
        if self.usage is None:
            raise RequestFailed("the reply has no usage, so its tokens cannot be counted")
        return self.usage
