"""A reply as a row of blocks, each opened once and closed before the next: Messages and Responses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from killcord import (
    Event,
    Finished,
    Logprob,
    Reasoning,
    Result,
    Text,
    ToolArguments,
    ToolCallFinished,
    ToolCallStarted,
)
from killcord_server.dialects.base import JSON
from killcord_server.dialects.encoding import sse

Delta = Text | Reasoning | ToolArguments


@dataclass
class ContentBlock:
    index: int
    opener: Text | Reasoning | ToolCallStarted
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    is_whole: bool = False  # closed, and neither cut short nor malformed

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockEncoder:
    """A subclass gives its API's events for each thing that happens to a block."""

    def __init__(self) -> None:
        self._closed: list[ContentBlock] = []
        self._open: ContentBlock | None = None
        self._begun = False

    def events(self, events: Sequence[tuple[int, Event]]) -> Iterator[bytes]:
        return self._write(message for _, event in events for message in self._take(event))

    def end(self) -> Iterator[bytes]:
        return iter(())

    def whole(self, results: Sequence[Result]) -> JSON:
        (choice,) = results[0].choices
        for event in choice.events:
            list(self._take(event))
        return self._whole(choice.finished)

    def _write(self, messages: Iterable[JSON]) -> Iterator[bytes]:
        beginning = [] if self._begun else self._on_begin()
        self._begun = True
        for message in chain(beginning, messages):
            yield from self._frame(message)

    def _frame(self, message: JSON) -> Iterator[bytes]:
        yield f"event: {message['type']}\n".encode()
        yield from sse(message)

    def _take(self, event: Event) -> Iterator[JSON]:
        match event:
            case Finished():
                yield from self._close(is_whole=not self._in_call and event.reason != "length")
                yield from self._on_finish(event)
            case ToolCallFinished():
                yield from self._close(is_whole=True)
            case ToolCallStarted():
                yield from self._start(event)
            case _ if event.text or (isinstance(event, Text) and event.logprobs):
                goes_on = self._open and type(self._open.opener) is type(event)
                if not (isinstance(event, ToolArguments) or goes_on):
                    yield from self._start(event)
                assert self._open
                self._open.texts.append(event.text)
                self._open.logprobs += event.logprobs if isinstance(event, Text) else ()
                yield from self._on_delta(self._open, event)

    @property
    def _in_call(self) -> bool:
        """Only `ToolCallFinished` makes a call whole."""
        return self._open is not None and isinstance(self._open.opener, ToolCallStarted)

    def _start(self, opener: Text | Reasoning | ToolCallStarted) -> Iterator[JSON]:
        yield from self._close(is_whole=not self._in_call)
        self._open = ContentBlock(len(self._closed), opener)
        yield from self._on_open(self._open)

    def _close(self, is_whole: bool) -> Iterator[JSON]:
        if block := self._open:
            block.is_whole = is_whole
            self._open = None
            self._closed.append(block)
            yield from self._on_close(block)

    def _on_begin(self) -> Iterable[JSON]:
        raise NotImplementedError

    def _on_open(self, block: ContentBlock) -> Iterable[JSON]:
        raise NotImplementedError

    def _on_delta(self, block: ContentBlock, delta: Delta) -> Iterable[JSON]:
        raise NotImplementedError

    def _on_close(self, block: ContentBlock) -> Iterable[JSON]:
        raise NotImplementedError

    def _on_finish(self, finished: Finished) -> Iterable[JSON]:
        raise NotImplementedError

    def _whole(self, finished: Finished) -> JSON:
        raise NotImplementedError
