"""How a request can go wrong, as its client sees it."""

from killcord import KillcordError

_LONGEST_QUOTE = 200


class RequestFailed(KillcordError):
    """The connection broke, or the answer was an error or could not be read."""


class Unreachable(RequestFailed):
    """No connection could be made."""


class Refused(RequestFailed):
    """The answer's HTTP status was not 200."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {quoted(message)}".removesuffix(": "))
        self.status = status


def quoted(text: str) -> str:
    """A server's words as one short line that cannot steer a terminal."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text[:_LONGEST_QUOTE])
    return " ".join(printable.split())
