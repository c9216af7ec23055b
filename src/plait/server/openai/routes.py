"""The routes under /v1."""

import asyncio
import time

from fastapi import APIRouter, Request, Response

from plait.engine.frontend import Frontend
from plait.protocol.errors import shown
from plait.server.errors import error_body
from plait.server.http import json_response, read_body
from plait.server.openai.chat import ChatChoices
from plait.server.openai.common import respond
from plait.server.openai.completions import CompletionChoices


def openai_routes(frontend: Frontend, model_name: str) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "plait",
        "root": frontend.config.model_path,
        "max_model_len": frontend.ready.limits.request_tokens,
    }

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name == model_name:
            return json_response(card)
        message = f"The model {shown(name)} is not served here; see /v1/models."
        return json_response(error_body(message, 404, "model_not_found"), 404)

    # Templates and tokenizers run in a thread, so that a long prompt does not hold up other clients.
    @router.post("/completions")
    async def completions(request: Request) -> Response:
        choices = await asyncio.to_thread(CompletionChoices, frontend.intake, await read_body(request))
        return await respond(frontend, request, model_name, choices)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        choices = await asyncio.to_thread(ChatChoices, frontend.intake, await read_body(request))
        return await respond(frontend, request, model_name, choices)

    return router
