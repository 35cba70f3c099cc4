"""One request and its response, as one scope that a hang-up cancels."""

import re
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, cast

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable
from quart import Response, request
from quart.utils import encode_headers
from quart_trio.asgi import TrioASGIHTTPConnection

from killcord_server.http.control import RequestControl
from killcord_server.http.uploads import Upload, UploadBudget
from killcord_server.settings import Limits

_KEY = "killcord.lifetime"
_BEFORE_PATH = re.compile(r"^(https?://[^/]*)?/?", re.IGNORECASE)
_SLICE = 2**16  # the send deadline is for each slice, so that a slow reader of a large body is not cut off


@dataclass(frozen=True, slots=True)
class Lifetime:
    """What a view enters or starts here lasts while its response is sent, and no longer."""

    resources: AsyncExitStack
    nursery: trio.Nursery
    control: RequestControl
    body: Upload


def lifetime() -> Lifetime:
    return cast("dict[str, Lifetime]", request.scope)[_KEY]


class Exchange(TrioASGIHTTPConnection):
    def __init__(self, limits: Limits, budget: UploadBudget, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._limits = limits
        self._budget = budget

    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        # hypercorn keeps a group of cancellations in a cycle, and with it all that the request had made.
        try:
            await self._run(receive, send)
        except* trio.Cancelled:
            pass
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _run(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        # Quart fails on a target with an empty path or a malformed host, outside any error handler.
        self.scope["path"] = "/" + _BEFORE_PATH.sub("", self.scope["path"])
        incoming = self._create_request_from_scope(send)
        body = Upload(incoming.content_length or 0, self._limits, self._budget)
        work = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._listen, body, receive, work)
            with work:
                async with AsyncExitStack() as resources:
                    resources.callback(body.release)
                    life = Lifetime(resources, nursery, RequestControl(incoming.headers), body)
                    cast("dict[str, object]", incoming.scope)[_KEY] = life
                    response = await self.app.handle_request(incoming)
                    assert isinstance(response, Response)
                    body.release_unless_taken()  # or a client with no key could hold it, by not reading
                    await self._respond(response, life.control, send)
            # Outside `work`, since hypercorn answers the last message with a disconnect. Cancelled by
            # that, it would never ready the connection for the next request.
            if not work.cancel_called:
                await send({"type": "http.response.body", "body": b"", "more_body": False})
            nursery.cancel_scope.cancel()

    async def _listen(self, body: Upload, receive: ASGIReceiveCallable, work: trio.CancelScope) -> None:
        while (message := await receive())["type"] == "http.request":
            body.add(message["body"], last=not message["more_body"])
        work.cancel()

    async def _respond(self, response: Response, control: RequestControl, send: ASGISendCallable) -> None:
        # OpenAI's clients read the first, and Anthropic's the second.
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = control.id
        headers = encode_headers(response.headers)
        await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
        async with response.response as body:
            async for data in body:
                for start in range(0, len(data), _SLICE):
                    await send(
                        {
                            "type": "http.response.body",
                            "body": data[start : start + _SLICE],
                            "more_body": True,
                        }
                    )
