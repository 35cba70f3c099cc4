"""Bytes in, the data of server-sent events out."""


class EventSplitter:
    def __init__(self) -> None:
        self._unfinished_line = bytearray()
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        self._unfinished_line += received
        if b"\n" not in received:
            return []
        *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(bytes(line[5:].strip()))
            elif not line.strip() and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events
