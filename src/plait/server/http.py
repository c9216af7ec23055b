"""What every protocol shares: reading bodies, event streams, and noticing that a client has left."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from plait.protocol.errors import RequestError
from plait.server.errors import describe_error

MAX_BODY_BYTES = 32 << 20


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


async def read_body(request: Request) -> dict[str, Any]:
    """A JSON object, whatever content type the client named."""
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise RequestError(f"The request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB; send less.")
        body = json.loads(data)
    except RequestError:
        raise
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The request's body must be a JSON object.")
    return body


async def reply_when_done(request: Request, work: Awaitable[None], body: Callable[[], Any]) -> Response:
    if not await _until_hang_up(request.receive, work):
        return Response()  # which nobody reads
    # In a thread, because the log-probabilities of a large batch take long enough to hold up other clients.
    return await asyncio.to_thread(lambda: json_response(body()))


async def _until_hang_up(receive: Receive, work: Awaitable[None]) -> bool:
    """Runs `work`. If the client leaves first, cancels it and returns False."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if working.done():
        working.result()
    return working.done()


class EventStream(Response):
    """Server-sent events, closed by [DONE]. A fault after the headers becomes the last event."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[Mapping[str, Any], None]) -> None:
        self._events = events
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _until_hang_up(receive, self._send_all(send))

    async def _send_all(self, send: Send) -> None:
        async def send_data(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    await send_data(_encode(event))
                    await asyncio.sleep(0)  # or a stream that has fallen behind would hold the event loop
        except Exception as error:
            body, status = describe_error(error)
            if status == 500:
                logging.getLogger(__name__).exception("A stream failed.")
            await send_data(_encode(body))
        await send_data(b"[DONE]", more=False)


def _encode(body: Any) -> bytes:
    # Escaped to ASCII: some clients split a stream's lines at U+2028 and its kin.
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
