"""The library refuses a request by its own names. A client is told the ones that it wrote."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from killcord import InvalidRequest


class ClientNames(dict[str, str]):
    """A place in the library's request, such as `tools[0].parameters` -> that place in the client's."""

    @contextmanager
    def in_refusals(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            if error.field is None:
                raise
            name, message = self._name_of(error.field), str(error)
            if message.startswith(error.field):
                message = name + message.removeprefix(error.field)
            raise type(error)(message, name) from None

    def _name_of(self, place: str) -> str:
        """The longest known start of the place is replaced."""
        ends = [step.start() for step in re.finditer(r"[.\[]|$", place)]
        known = next((place[:end] for end in reversed(ends) if place[:end] in self), None)
        return place if known is None else self[known] + place.removeprefix(known)
