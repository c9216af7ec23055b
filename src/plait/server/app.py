"""Puts the protocols together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from plait.engine.frontend import Frontend
from plait.protocol.errors import PlaitError, shown
from plait.server.errors import describe_error, error_body
from plait.server.http import json_response
from plait.server.native import native_routes
from plait.server.openai.routes import openai_routes


def create_app(frontend: Frontend, model_name: str) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (PlaitError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.include_router(native_routes(frontend))
    app.include_router(openai_routes(frontend, model_name))
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return json_response(*describe_error(error))
    message = f"{error.detail}: {request.method} {shown(request.scope['path'])}."
    response = json_response(error_body(message, error.status_code), error.status_code)
    response.headers.update(error.headers or {})
    return response
