"""An engine that answers rows as the server would, in their order, and is kept full meanwhile."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from plait.batch.rows import Row, Source
from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.engine.quota import SERVER_QUOTA
from plait.protocol.errors import ConfigError, EngineError, RequestError, unknown_name
from plait.server.app import TRANSLATIONS
from plait.server.errors import Fault
from plait.server.exchange import Exchange
from plait.server.http import Json, encoded, parse_body

_BATCHES_AHEAD = 4  # of samples in the engine, so that it never waits for the next
_HELD_BYTES = 64 << 20  # of lines that wait for an earlier row
_NOT_A_ROWS_FAULT = (ConfigError, EngineError, OSError, MemoryError)


def start_engine(config: EngineConfig) -> Frontend:
    """In a child process, so that templates and JSON never hold the step loop's interpreter lock."""
    unlimited = msgspec.structs.replace(config, max_queued_requests=2**31 - 1)  # a job bounds what it sends
    return Frontend(unlimited, ProcessLink(ServerConfig().watchdog_timeout), SERVER_QUOTA)


class Worker:
    def __init__(self, frontend: Frontend, model: str, style: Mapping[str, Any]) -> None:
        self._frontend, self._model, self._style = frontend, model, style

    async def answer(self, rows: Iterable[Row], write: Callable[[bytes], None]) -> None:
        """Writes a line for each row. What is not a row's own fault is raised, and that row gets no line."""
        running: dict[asyncio.Task[bytes], tuple[int, int]] = {}  # with its row's place and number of samples
        ended, held = asyncio.Queue[asyncio.Task[bytes]](), dict[int, bytes]()
        samples = held_bytes = written = 0

        async def collect() -> None:
            nonlocal samples, held_bytes, written
            place, own = running.pop(task := await ended.get())
            held[place] = task.result()
            samples, held_bytes = samples - own, held_bytes + len(held[place])
            while line := held.pop(written, None):
                write(line)
                written, held_bytes = written + 1, held_bytes - len(line)

        try:
            for place, row in enumerate(rows):
                exchange = self._translated(row)
                own = 1 if isinstance(exchange, Fault) else max(len(exchange.replies), 1)
                task = asyncio.create_task(self._line(row.id, row.custom_id, exchange))
                task.add_done_callback(ended.put_nowait)
                running[task], samples = (place, own), samples + own
                await asyncio.sleep(0)  # so that it is submitted now
                while samples >= _BATCHES_AHEAD * self._frontend.ready.limits.rows or held_bytes > _HELD_BYTES:
                    await collect()
            while running:
                await collect()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _translated(self, row: Row) -> Exchange | Fault:
        if row.problem:
            return Fault(400, row.problem)
        try:
            url, body = row.url, row.body
            if row.plain:
                url, body = self._plain_route, json.dumps(self._plain_body(self._plain_route, json.loads(body)))
            if url not in TRANSLATIONS:
                return Fault(404, unknown_name("url", url, TRANSLATIONS))
            exchange = TRANSLATIONS[url](self._frontend.intake, parse_body(bytearray(body, "ascii")), self._model)
            return Fault(400, "A batch cannot stream; leave out stream.") if exchange.stream else exchange
        except Exception as error:
            return _fault(error)

    @cached_property
    def _plain_route(self) -> str:
        """It is tried on one prompt, so that a wrong flag stops the job and does not fail every row."""
        task = self._frontend.spec.task
        generating = "/v1/completions" if self._style.get("raw") else "/v1/chat/completions"
        url = {"generate": generating, "embed": "/v1/embeddings", "classify": "/encode"}[task]
        if task != "generate" and self._style:
            raise ConfigError("This model predicts no tokens; leave out --system, --raw and the sampling flags.")
        try:
            TRANSLATIONS[url](self._frontend.intake, self._plain_body(url, "a"), self._model)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        return url

    def _plain_body(self, url: str, prompt: str | list[Any]) -> Json:
        body, intake = {name: value for name, value in self._style.items() if name != "raw"}, self._frontend.intake
        if url == "/v1/chat/completions":
            opening = [{"role": "system", "content": body.pop("system")}] if "system" in body else []
            said = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return {**body, "messages": opening + said}
        if not isinstance(prompt, str):
            raise RequestError("A list of messages needs a model that chats, and no --raw; give text.")
        if url != "/v1/completions":
            return {"input" if url == "/v1/embeddings" else "text": prompt}
        if "max_tokens" not in body and intake.preferred.get("max_new_tokens") is None:  # the route would stop at 16
            body["max_tokens"] = max(intake.limits.request_tokens - len(intake.text_prompt(prompt).ids), 1)
        return {**body, "prompt": prompt}

    async def _line(self, name: str, custom_id: str, exchange: Exchange | Fault) -> bytes:
        def line(status: int, body: Any, error: Json | None = None) -> bytes:
            response = {"status_code": status, "request_id": name, "body": body}
            return encoded({"id": name, "custom_id": custom_id, "response": response, "error": error}) + b"\n"

        if isinstance(exchange, Fault):
            fault = exchange
        else:
            try:
                await self._frontend.streams.finish(exchange.replies)
                return line(200, exchange.whole())
            except Exception as error:
                fault = _fault(error)
        body = fault.as_openai()
        return line(fault.status, body, {"code": fault.code or body["error"]["type"], "message": fault.message})


def answer_here(config: EngineConfig, source: Source, skipped: int, write: Callable[[bytes], None]) -> None:
    """Answers the rows after the `skipped` first, on this machine."""
    with closing(start_engine(config)) as frontend:
        asyncio.run(Worker(frontend, source.model, source.style).answer(islice(source, skipped, None), write))


def _fault(error: Exception) -> Fault:
    """What the server would answer."""
    if isinstance(error, _NOT_A_ROWS_FAULT):
        raise error
    if not isinstance(error, RequestError):
        logging.getLogger(__name__).exception("A row failed.")
    return Fault.of(error)
