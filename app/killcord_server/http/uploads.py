"""What clients send, which is within a size limit and a shared budget from its first byte to its release."""

import io
from dataclasses import dataclass

import trio
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge, RequestTimeout, ServiceUnavailable

from killcord_server.settings import Limits


@dataclass(eq=False, slots=True)
class UploadBudget:
    limit: int
    held: int = 0


class Share:
    """What one body, or one connection's unparsed input, holds of the budget."""

    def __init__(self, budget: UploadBudget) -> None:
        self._budget = budget
        self._size = 0

    def resize(self, size: int) -> None:
        self._budget.held += size - self._size
        self._size = size

    def leaves_free(self, size: int) -> bool:
        return self._budget.limit - self._budget.held >= size


# A body must leave this many times its size free. So the budget runs out for the largest first, and no
# crowd of one size keeps much smaller ones out.
_HEADROOM = 4


class Upload:
    def __init__(self, declared_bytes: int, limits: Limits, budget: UploadBudget) -> None:
        self._declared_bytes = declared_bytes
        self._limits = limits
        self._share = Share(budget)
        self._buffer = io.BytesIO()  # gives up its bytes without a copy
        self._changed = trio.lowlevel.ParkingLot()
        self._refusal: HTTPException | None = None
        self._complete = False
        self._taken = False
        self.add(b"", last=False)

    def add(self, data: bytes, *, last: bool) -> None:
        if self._buffer.closed:
            return
        self._buffer.write(data)
        self._share.resize(size := self._buffer.tell())
        self._complete = last
        if max(size, self._declared_bytes) > (most := self._limits.body_bytes):
            self._refuse(RequestEntityTooLarge(f"the body is larger than {most} bytes"))
        elif data and not self._share.leaves_free(_HEADROOM * size):
            self._refuse(ServiceUnavailable("the bodies of open requests leave no room for one of this size"))
        self._changed.unpark_all()

    async def read(self) -> bytes:
        """All of it. It goes on counting, for what is parsed from it."""
        whole, pause = self._limits.upload_seconds, self._limits.upload_pause_seconds
        deadline = trio.current_time() + whole
        while not (self._complete or self._refusal):
            with trio.move_on_at(min(deadline, trio.current_time() + pause)) as pace:
                await self._changed.park()
            if pace.cancelled_caught:
                raise RequestTimeout(f"a body must arrive within {whole:g} s, with no pause of {pause:g} s")
        if self._refusal:
            raise self._refusal
        self._taken = True
        with self._buffer:
            return self._buffer.getvalue()

    def release_unless_taken(self) -> None:
        if not self._taken:
            self.release()

    def release(self) -> None:
        """What arrives after this is thrown away."""
        self._buffer.close()
        self._share.resize(0)

    def _refuse(self, refusal: HTTPException) -> None:
        self._refusal = refusal
        self.release()
