"""Two ways in which output ends itself: a stop string, or going round in circles."""

CYCLE_WINDOW = 1024
LONGEST_CYCLE = 128


class StopStrings:
    """Lets text through as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        # For each, where in the held text it may have begun. No place is tried again once it has failed.
        self._starts = dict.fromkeys(stops, 0)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if not self._starts:
            return text
        text = self._held + text
        places = ((text.find(stop, start), stop) for stop, start in self._starts.items())
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            # The one that is complete first, so that the cut does not depend on how text is tokenised.
            _, end, self.matched = min(found)
            self._held = ""
            return text[:end]
        starts = {stop: _start_of_overlap(text, stop, start) for stop, start in self._starts.items()}
        end = min(starts.values())
        self._starts = {stop: start - end for stop, start in starts.items()}
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", dict.fromkeys(self._starts, 0)
        return held


def _start_of_overlap(text: str, stop: str, earliest: int) -> int:
    start = text.find(stop[0], max(earliest, len(text) - len(stop)))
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
