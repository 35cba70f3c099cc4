"""Two ways in which output ends itself: a stop string, or going round in circles."""

CYCLE_WINDOW = 1024
LONGEST_CYCLE = 128


class StopStrings:
    """Lets text through as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        found = [(text.find(stop), len(stop), stop) for stop in self._stops if stop in text]
        if found:
            # The one that is complete first, so that the cut does not depend on how text is tokenised.
            start, _, self.matched = min(found, key=lambda hit: (hit[0] + hit[1], hit[0]))
            self._held = ""
            return text[:start]
        start = min(_start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


class CycleWatch:
    """Notices when the last `CYCLE_WINDOW` tokens are one short cycle."""

    def __init__(self) -> None:
        self._recent = ""  # a character per token, so that `str.find` does the searching

    def feed(self, token: int) -> bool:
        recent = self._recent = (self._recent + chr(token))[-CYCLE_WINDOW:]
        if len(recent) < CYCLE_WINDOW:
            return False
        period = recent.find(recent[:-LONGEST_CYCLE], 1)
        return period > 0 and recent[period:] == recent[:-period]
