"""One engine behind the plain server's routes, as a Ray Serve deployment whose calls carry HTTP requests."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec.structs import replace
from ray import serve
from starlette.types import Message

from plait.cluster.connect import keep_replica_on_loopback
from plait.cluster.placement import Ticket
from plait.config.engine import EngineConfig
from plait.config.logs import start_logging
from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.engine.quota import SERVER_QUOTA
from plait.protocol.errors import EngineError
from plait.protocol.limits import Limits
from plait.protocol.messages import Failed
from plait.server.app import create_app
from plait.server.gate import STOPPING

# The relay takes about 2,500 messages a second from Ray, which would queue any more without limit. So a stream pauses
# between its messages, longer the more streams there are, and then sends all the tokens that it has gained.
_MESSAGES_A_SECOND, _LEAST_PAUSE_SECONDS = 1500, 0.005
_UNPAUSED = 3  # messages, which bring the first token
_STOPPED = Failed(STOPPING)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    """It has no headers, so that no key travels through Ray."""

    method: str
    path: str
    query: bytes
    body: bytes


@dataclass(frozen=True)
class Whole:
    replica: str
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class Replica:
    def __init__(self, config: EngineConfig, settings: ServerConfig) -> None:
        keep_replica_on_loopback()
        start_logging(settings.log_level)
        self._name: str = serve.get_replica_context().replica_id.unique_id
        if config.random_seed is not None:  # by name, since a replacement inherits its forerunner's rank
            config = replace(config, random_seed=random.Random(f"{config.random_seed} {self._name}").getrandbits(63))
        self._frontend = Frontend(config, ProcessLink(settings.watchdog_timeout), SERVER_QUOTA)
        self._app = create_app(self._frontend, settings)
        self._open, self._reported = 0, False

    async def stream(self, call: Call, ticket: Ticket) -> AsyncIterator[list[Message]]:
        """Nothing, if the engine has failed. Cancelling this aborts the request."""
        if self._frontend.client.failure:
            return
        queue = asyncio.Queue[Message]()
        running = asyncio.ensure_future(self._run(call, queue))
        self._open += 1
        try:
            for sent in count(1):
                messages = _joined([await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))])
                yield messages
                if is_last(messages[-1]):
                    return
                if sent >= _UNPAUSED:
                    streams = self._open * ticket.choices
                    await asyncio.wait([running], timeout=max(streams / _MESSAGES_A_SECOND, _LEAST_PAUSE_SECONDS))
        finally:
            self._open -= 1
            running.cancel()

    async def whole(self, call: Call) -> Whole:
        await self._run(call, queue := asyncio.Queue[Message]())
        start, rest = _joined([queue.get_nowait() for _ in range(queue.qsize())])
        return Whole(self._name, start["status"], start["headers"], rest["body"])

    async def _run(self, call: Call, queue: asyncio.Queue[Message]) -> None:
        scope = {"type": "http", "method": call.method, "path": call.path, "query_string": call.query, "headers": []}
        incoming = asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": call.body})
        try:
            await self._app(scope, incoming.get, queue.put)
        except Exception:  # the app has sent its 500
            _log.exception("A request failed.")

    async def describe(self) -> tuple[dict[str, Any], Limits]:
        return self._frontend.info(), self._frontend.ready.limits

    async def stop(self) -> None:
        """Running requests get an error, each in its own protocol."""
        self._frontend.client.deliver(_STOPPED)

    async def check_health(self) -> None:
        if (failure := self._frontend.client.failure) and failure is not _STOPPED:
            if not self._reported:
                self._reported = True
                _log.error("Replica %s is being replaced, after this error: %s", self._name, failure.message)
            raise EngineError(failure.message)

    def __del__(self) -> None:
        with suppress(AttributeError):  # the engine never started
            self._frontend.client.deliver(_STOPPED)
            self._frontend.close()


def _joined(messages: list[Message]) -> list[Message]:
    """So that the relay writes once, and notices a closed connection before it writes again."""
    if not (bodies := [message["body"] for message in messages if "body" in message]):
        return messages
    return [*messages[: -len(bodies)], {**messages[-1], "body": b"".join(bodies)}]


def is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
