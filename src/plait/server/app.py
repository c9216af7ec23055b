"""Puts the routes together."""

import asyncio
import logging
import re
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.intake import Intake
from plait.protocol.errors import PlaitError, shown
from plait.server import native
from plait.server.anthropic.messages import Messages, count_tokens
from plait.server.errors import Fault
from plait.server.exchange import Answer, Exchange
from plait.server.http import Json, json_response, parse_body, read_body
from plait.server.openai.chat import ChatCompletion
from plait.server.openai.completions import Completion
from plait.server.openai.embeddings import embeddings
from plait.server.openai.responses import Responses
from plait.server.openapi import description
from plait.server.operations import operation_routes
from plait.server.page import chat_page

Translate = Callable[[Intake, Json, str], Exchange]  # of a body, with the name that the model is served under

TRANSLATIONS: dict[str, Translate] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/embeddings": embeddings,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": count_tokens,
    "/generate": native.Generation,
    "/encode": native.encode,
    "/v1/rerank": native.rerank,
    **dict.fromkeys(("/rerank", "/v2/rerank"), native.rerank_as_vllm),
    "/v1/score": native.score,
    **dict.fromkeys(("/tokenize", "/v1/tokenize"), native.tokenize),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), native.detokenize),
}
_LOGGED_BYTES = 4096
_log = logging.getLogger(__name__)


def create_app(frontend: Frontend, settings: ServerConfig) -> Starlette:
    names = settings.served_model_names or (frontend.config.model_path,)

    async def answer(request: Request) -> Answer:
        path, data = request.scope["path"], await read_body(request)
        if settings.log_requests:
            log_request(path, data)
        frontend.streams.check_room()
        # Templates and tokenizers run in a thread, so that a long prompt does not hold up other clients.
        exchange = await asyncio.to_thread(lambda: TRANSLATIONS[path](frontend.intake, parse_body(data), names[0]))
        return Answer(frontend.streams, exchange, settings.keep_alive_interval)

    routes: list[Route] = [
        *(Route(path, answer, methods=["POST"]) for path in TRANSLATIONS),
        *operation_routes(frontend, settings, names),
        Route("/", lambda _: chat_page()),
        Route("/openapi.json", lambda _: json_response(description(routes))),
    ]
    for route in routes:  # older Starlettes match a path with a line break after it, which the gate would not know
        route.path_regex = re.compile(route.path_regex.pattern + r"\Z")
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((PlaitError, HTTPException, Exception), _on_error))
    app.router.redirect_slashes = False
    return app


def log_request(path: str, data: bytearray) -> None:
    _log.info("POST %s %r", path, data[:_LOGGED_BYTES].decode(errors="replace"))


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        response = Fault.of(error).response(path)
        if response.status_code == 500:
            response.headers["Connection"] = "close"  # as uvicorn then does
        return response
    response = Fault(error.status_code, f"{error.detail}: {request.method} {shown(path)}.").response(path)
    response.headers.update(error.headers or {})
    return response
