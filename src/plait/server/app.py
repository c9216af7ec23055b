"""Puts the routes together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.intake import Intake
from plait.protocol.errors import PlaitError, shown
from plait.server import native
from plait.server.anthropic.messages import Messages, count_tokens
from plait.server.errors import Fault
from plait.server.exchange import Answer, Exchange
from plait.server.http import Json, parse_body, read_body
from plait.server.openai.chat import ChatCompletion
from plait.server.openai.completions import Completion
from plait.server.openai.embeddings import embeddings
from plait.server.openai.models import model_routes
from plait.server.openai.responses import Responses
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


def create_app(frontend: Frontend, settings: ServerConfig) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (PlaitError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    names = settings.served_model_names or (frontend.config.model_path,)
    for path, translate in TRANSLATIONS.items():
        app.add_route(path, _route(frontend, translate, names[0], settings), ["POST"])
    app.add_route("/", lambda _: chat_page())
    app.include_router(model_routes(frontend, names))
    app.include_router(operation_routes(frontend, settings, names[0]))
    return app


def _route(
    frontend: Frontend, translate: Translate, name: str, settings: ServerConfig
) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        data = await read_body(request)
        if settings.log_requests:
            log_request(request.scope["path"], data)
        frontend.streams.check_room()
        # Templates and tokenizers run in a thread, so that a long prompt does not hold up other clients.
        exchange = await asyncio.to_thread(lambda: translate(frontend.intake, parse_body(data), name))
        return Answer(frontend.streams, exchange, settings.keep_alive_interval)

    return answer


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
