"""The app in front of the replicas. A request goes to one of them, and an operator's to all."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from typing import cast

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from plait.cluster.placement import Mark, Ticket, marks_of
from plait.cluster.replica import Call, Whole, is_last
from plait.config.server import ServerConfig
from plait.protocol.errors import EngineError, PlaitError, RequestError
from plait.server.app import TRANSLATIONS, log_request
from plait.server.errors import CODE_HEADER, QUEUE_FULL, Fault
from plait.server.exchange import until_hang_up
from plait.server.http import json_response, parse_body, read_body
from plait.server.operations import (
    ADMIN_ROUTES,
    FLUSH_ROUTES,
    INFO_ROUTES,
    LONGEST_FLUSH_SECONDS,
    PROBE_SECONDS,
    PROBES,
)

_CACHED = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate")
_QUEUE_FULL = (CODE_HEADER.encode(), QUEUE_FULL.encode())  # any other 503 may come from a request that has run
_NONE_READY = "No replica is ready; try again shortly."
_LOST = "The replica that held this request has died; send it again."
_ANSWER_SECONDS = 5  # half of what Prometheus gives a scrape


class Relay:
    def __init__(self, replicas: DeploymentHandle, settings: ServerConfig) -> None:
        self._replicas, self._settings = replicas, settings
        self._stream = replicas.options(method_name="stream", stream=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            data = await read_body(Request(scope, receive))
            call = Call(scope["method"], path, scope["query_string"], bytes(data))
            if self._settings.log_requests and path in TRANSLATIONS:
                log_request(path, data)
            if path in (*PROBES, *ADMIN_ROUTES, *INFO_ROUTES, "/metrics"):
                await (await self._ask_all(call))(scope, receive, send)
            else:
                marks = await asyncio.to_thread(_marks, data) if path in _CACHED else []
                await until_hang_up(self._forward(call, Ticket(marks), send), receive)
        except PlaitError as error:
            await Fault.of(error).response(path)(scope, receive, send)

    async def _forward(self, call: Call, ticket: Ticket, send: Send) -> None:
        """What a replica has begun is never sent to another, since it may be what killed the first."""
        begun, refusal = False, list[Message]()
        try:
            while True:
                response = self._stream.remote(call, ticket=ticket)
                async for messages in response:
                    if _QUEUE_FULL in messages[0].get("headers", ()):
                        refusal = messages
                        continue
                    for message in messages:
                        if not begun:
                            name = (b"x-plait-replica", str(ticket.replica).encode())
                            begun, message["headers"] = True, [*message["headers"], name]
                        ticket.done = is_last(message)
                        await send(message)
                if begun:
                    return
                again = ticket.replica in ticket.refused_by  # the router has found no other
                ticket.refused_by.add(ticket.replica)
                if again or len(ticket.refused_by) >= ticket.choices:
                    break
            ticket.done = True
            if not refusal:
                raise EngineError(_NONE_READY)
            for message in refusal:
                await send(message)
        except (RayError, RayServeException):
            if not begun:
                raise EngineError(_LOST if ticket.replica else _NONE_READY) from None
            if not ticket.done:
                await send({"type": "http.response.body", "body": Fault(503, _LOST).last_event(call.path)})
        except asyncio.CancelledError:
            if not ticket.done:
                response.cancel()
            raise
        finally:
            ticket.done = True

    async def _gather(self, call: Call) -> tuple[list[Whole], int]:
        """The answers that come in time, and the number of live replicas that gave none. A probe needs only one 200."""
        answers, waiting = list[Whole](), set[asyncio.Future[Whole]]()
        try:
            with suppress(RayServeException, TimeoutError):  # the first, if there is no replica
                async with asyncio.timeout(_patience(call)):
                    # Serve's public `results_async` gives all of the answers or none.
                    results = await self._replicas.broadcast("whole", call)._fetch_replica_results_async()
                    waiting = {asyncio.ensure_future(result.get_async()) for result in results}
                    while waiting and not (call.path in PROBES and any(own.status == 200 for own in answers)):
                        done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                        answers += [task.result() for task in done if not (task.cancelled() or task.exception())]
        finally:
            for task in waiting:
                task.cancel()
        return answers, len(waiting)

    async def _ask_all(self, call: Call) -> Response:
        answers, silent = await self._gather(call)
        if not answers:
            raise EngineError(_NONE_READY)
        good = [answer for answer in answers if answer.status == 200]
        if good and call.path == "/metrics":
            return Response(_merged_metrics(good), headers={"content-type": _headers(good[0])["content-type"]})
        if good and call.path in INFO_ROUTES:
            infos = {answer.replica: parse_body(bytearray(answer.body)) for answer in good}
            states = [state | {"replica": name} for name, info in infos.items() for state in info["internal_states"]]
            own = self._settings.redacted() | {"dp_size": len(infos), "internal_states": states}
            return json_response(infos[good[0].replica] | own)
        # One replica is enough for a probe. A flush needs all but those whose engine, and so whose cache, is gone.
        refusals = [answer for answer in answers if answer.status not in (200, 503)]
        if silent and not refusals and call.path in ADMIN_ROUTES:
            raise EngineError(
                f"{silent} of the replicas did not answer within {_patience(call):g} seconds, though the others did; "
                "try again shortly."
            )
        chosen = (refusals or good or answers)[0]
        return Response(chosen.body, chosen.status, _headers(chosen))


def _patience(call: Call) -> float:
    """Seconds for the replicas to answer in, which include those that the route itself may wait."""
    if call.path == "/health_generate":
        return _ANSWER_SECONDS + PROBE_SECONDS
    with suppress(ValueError):
        asked = float(QueryParams(call.query).get("timeout", 0))
        if call.path in FLUSH_ROUTES and 0 < asked <= LONGEST_FLUSH_SECONDS:  # a replica refuses any other
            return _ANSWER_SECONDS + asked
    return _ANSWER_SECONDS


def _marks(data: bytearray) -> list[Mark]:
    try:
        return marks_of(parse_body(data))
    except RequestError:
        return []


def _headers(answer: Whole) -> dict[str, str]:
    return {name.decode(): value.decode() for name, value in answer.headers}


def _merged_metrics(answers: list[Whole]) -> bytes:
    """Each replica's own series, since a sum would seem to be reset whenever one leaves."""
    families: dict[str, Metric] = {}
    for answer in answers:
        for family in text_string_to_metric_families(answer.body.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, sample.labels | {"replica": answer.replica}, sample.value)
    return generate_latest(cast(Collector, SimpleNamespace(collect=families.values)))
