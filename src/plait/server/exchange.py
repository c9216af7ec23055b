"""What every protocol shares: a checked request runs, and its updates go out whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any

from starlette.types import Receive, Scope, Send

from plait.engine.reply import Reply, Update
from plait.engine.streams import Streams
from plait.protocol.errors import RequestError
from plait.server.errors import Fault
from plait.server.http import DONE, Json, framed, json_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange:
    """A request in one protocol, as the engine's replies and the way to write them."""

    replies: list[Reply]
    stream = False
    last_line = DONE  # of a stream

    def whole(self) -> Any:
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    def events(self, update: Update) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self) -> Iterable[Json]:
        return ()

    def failing(self, fault: Fault, path: str) -> bytes:
        """In place of `closing` and the last line."""
        return fault.last_event(path)

    def refuse_if_aborted(self) -> None:
        """For a protocol that has no ending for that."""
        if any(reply.finish == "abort" for reply in self.replies):
            raise RequestError("The request was ended through /abort_request.")


class Plain(Exchange):
    """One that never streams."""

    def __init__(self, replies: list[Reply], result: Callable[[], Any]) -> None:
        self.replies, self._result = replies, result

    def whole(self) -> Any:
        self.refuse_if_aborted()
        return self._result()


class Answer:
    """Ends its requests if the client leaves. An error before the first byte gets a status of its own."""

    def __init__(self, streams: Streams, exchange: Exchange, keep_alive_seconds: float) -> None:
        self._streams, self._exchange, self._keep_alive_seconds = streams, exchange, keep_alive_seconds
        self._silent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = (
            self._send_events(scope["path"], send) if self._exchange.stream else self._send_whole(scope, receive, send)
        )
        await until_hang_up(work, receive)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._exchange.replies:
            await self._streams.finish(self._exchange.replies)
        # In a thread, because the log-probabilities of a large batch take long enough to hold up other clients.
        response = await asyncio.to_thread(lambda: json_response(self._exchange.whole()))
        await response(scope, receive, send)

    async def _send_events(self, path: str, send: Send) -> None:
        exchange = self._exchange
        async with aclosing(self._streams.async_updates(exchange.replies)) as batches:
            await anext(batches)
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
            keeping_alive = asyncio.ensure_future(self._keep_alive(send))
            try:
                await self._write(send, framed(exchange.opening()))
                async for updates in batches:
                    await self._write(send, b"".join([framed(exchange.events(update)) for update in updates]))
                last = framed(exchange.closing()) + exchange.last_line
            except Exception as error:
                if (fault := Fault.of(error)).status == 500:
                    logging.getLogger(__name__).exception("A stream failed.")
                last = exchange.failing(fault, path)
            finally:
                keeping_alive.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _write(self, send: Send, data: bytes) -> None:
        if data:
            self._silent = False
            await send({"type": "http.response.body", "body": data, "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        """So that a proxy does not give up on a request that is queued or has a long prompt."""
        while self._keep_alive_seconds:
            self._silent = True
            await asyncio.sleep(self._keep_alive_seconds)
            if self._silent:
                await self._write(send, b": keep-alive\n\n")


async def until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(_hang_up(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if working.done():
        working.result()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
