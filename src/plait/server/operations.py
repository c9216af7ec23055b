"""The routes that run no request: probes, the model's names and settings, metrics, and flushing and aborting."""

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from plait.config.server import ServerConfig
from plait.engine.calls import TRAINERS_CALLS, generate_call, refuse_training
from plait.engine.encoding import encode_call
from plait.engine.frontend import Frontend
from plait.engine.intake import parse_options
from plait.protocol.errors import EngineError, RequestError, checked, shown
from plait.server.errors import Fault
from plait.server.http import json_response, parse_body, read_body
from plait.server.metrics import metrics_response

_QUICK_PROBES = ("/health", "/ready", "/ping")
PROBES = (*_QUICK_PROBES, "/health_generate")
FLUSH_ROUTES = ("/flush_cache", "/reset_prefix_cache")
ADMIN_ROUTES = (*FLUSH_ROUTES, "/abort_request")
PROBE_SECONDS, LONGEST_FLUSH_SECONDS = 20.0, 3600
INFO_ROUTES = ("/server_info", "/get_server_info")
_POLL_SECONDS = 0.02
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_FLUSH_SECONDS)]


class Abort(msgspec.Struct, frozen=True):
    rid: str = ""
    abort_all: bool = False


def operation_routes(frontend: Frontend, settings: ServerConfig, names: Sequence[str]) -> list[Route]:
    client, name = frontend.client, names[0]
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "plait",
        "root": frontend.config.model_path,
        "max_model_len": frontend.ready.limits.request_tokens,
    }

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [{"id": own, **card} for own in names]})

    async def model(request: Request) -> Response:
        if (asked := request.path_params["name"]) in names:
            return json_response({"id": asked, **card})
        fault = Fault(404, f"The model {shown(asked)} is not served here; see /v1/models.", "model_not_found")
        return fault.response(request.scope["path"])

    async def health(request: Request) -> Response:
        client.check()
        return Response()

    async def health_generate(request: Request) -> Response:
        """An idle engine is given a token to make. A busy one need only finish a step."""
        steps, deadline = client.steps, time.monotonic() + PROBE_SECONDS
        while client.steps == steps:
            client.check()
            if time.monotonic() > deadline:
                raise EngineError(f"The engine has not finished a step for {PROBE_SECONDS:g} seconds.")
            if not client.unfinished:
                _submit_probe(frontend)
            await asyncio.sleep(_POLL_SECONDS)
        return Response()

    async def model_info(request: Request) -> Response:
        return json_response(frontend.model_info() | {"served_model_name": name})

    async def server_info(request: Request) -> Response:
        return json_response(frontend.info() | settings.redacted() | {"served_model_name": name})

    async def metrics(request: Request) -> Response:
        return metrics_response(frontend, settings.metrics_names, name)

    async def flush_cache(request: Request) -> Response:
        seconds = checked("timeout", request.query_params.get("timeout", 0), _Seconds, RequestError, strict=False)
        deadline = time.monotonic() + seconds
        while client.unfinished or not await asyncio.to_thread(client.flush_cache):
            if time.monotonic() >= deadline:
                return PlainTextResponse("Requests are running, so the cache was kept; add ?timeout= to wait.\n", 400)
            await asyncio.sleep(_POLL_SECONDS)
        return PlainTextResponse("Cache flushed.\n")

    async def abort_request(request: Request) -> Response:
        asked = parse_options(Abort, parse_body(await read_body(request)))
        if not (asked.rid or asked.abort_all):
            raise RequestError("Name the request with rid, or set abort_all to true.")
        frontend.streams.interrupt(None if asked.abort_all else asked.rid)
        return Response()

    async def for_trainers(request: Request) -> Response:
        refuse_training(request.scope["path"])

    table = [
        (["/v1/models"], ["GET"], models),
        (["/v1/models/{name:path}"], ["GET"], model),
        (_QUICK_PROBES, ["GET", "POST"], health),
        (["/health_generate"], ["GET"], health_generate),
        (["/model_info", "/get_model_info"], ["GET"], model_info),
        (INFO_ROUTES, ["GET"], server_info),
        (["/metrics"], ["GET"], metrics),
        (FLUSH_ROUTES, ["GET", "POST"], flush_cache),
        (["/abort_request"], ["POST"], abort_request),
        ([f"/{call}" for call in TRAINERS_CALLS], ["GET", "POST"], for_trainers),
    ]
    return [Route(path, answer, methods=methods) for paths, methods, answer in table for path in paths]


def _submit_probe(frontend: Frontend) -> None:
    """Past the streams, so that it counts in no metric."""
    if frontend.spec.task == "generate":
        replies = generate_call(frontend.intake.plain(), None, [0], {"max_new_tokens": 1}, {}, stream=False).replies
    else:
        replies = encode_call(frontend.intake, None, [0], None, {}).replies
    frontend.client.submit([replies[0].request], lambda _: None)
