"""One request and its response, as one scope that a hang-up cancels."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import cast

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable
from quart import Request, Response, request
from quart.utils import encode_headers
from quart_trio.asgi import TrioASGIHTTPConnection

from killcord_server.http.tickets import Ticket

_KEY = "killcord.lifetime"
_SLICE = 2**16  # the send deadline is for each slice, so that a slow reader of a large body is not cut off


@dataclass(frozen=True, slots=True)
class Lifetime:
    """What a view enters or starts here lasts while its response is sent, and no longer."""

    resources: AsyncExitStack
    nursery: trio.Nursery
    ticket: Ticket


def lifetime() -> Lifetime:
    return cast("dict[str, Lifetime]", request.scope)[_KEY]


class Exchange(TrioASGIHTTPConnection):
    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        incoming = self._create_request_from_scope(send)
        work = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._listen, incoming, receive, work)
            with work:
                async with AsyncExitStack() as resources:
                    await self._respond(
                        incoming, Lifetime(resources, nursery, Ticket(incoming.headers)), send
                    )
            # Outside `work`, since hypercorn answers the last message with a disconnect. Cancelled by
            # that, it would never ready the connection for the next request.
            if not work.cancel_called:
                await send({"type": "http.response.body", "body": b"", "more_body": False})
            nursery.cancel_scope.cancel()

    async def _listen(self, incoming: Request, receive: ASGIReceiveCallable, work: trio.CancelScope) -> None:
        while (message := await receive())["type"] == "http.request":
            incoming.body.append(message["body"])
            if not message["more_body"]:
                incoming.body.set_complete()
        work.cancel()

    async def _respond(self, incoming: Request, life: Lifetime, send: ASGISendCallable) -> None:
        cast("dict[str, object]", incoming.scope)[_KEY] = life
        response = await self.app.handle_request(incoming)
        assert isinstance(response, Response)
        # OpenAI's clients read the first, and Anthropic's the second.
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = life.ticket.id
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
