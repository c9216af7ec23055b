"""The routes that SGLang calls its own."""

import asyncio

import msgspec
from fastapi import APIRouter, Request, Response

from plait.engine.calls import generate_call
from plait.engine.frontend import Frontend
from plait.engine.intake import parse_options
from plait.server.http import EventStream, read_body, reply_when_done


class _Delivery(msgspec.Struct):
    stream: bool = False


def native_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        frontend.client.check()
        return Response()

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        body = await read_body(request)
        stream = parse_options(_Delivery, body).stream
        text, ids, params, _ = (body.pop(key, None) for key in ("text", "input_ids", "sampling_params", "stream"))
        call = await asyncio.to_thread(generate_call, frontend.intake, text, ids, params, body, stream)
        frontend.client.check()
        if stream:
            return EventStream(frontend.async_results(call))
        return await reply_when_done(request, frontend.finish(call.replies), call.results)

    return router
