"""Puts the protocols together, and serves them."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from plait.config.engine import EngineConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.protocol.errors import ConfigError, PlaitError, shown
from plait.server.http import describe_error, error_body, json_response
from plait.server.native import native_routes
from plait.server.openai.routes import openai_routes

_SHUTDOWN_SECONDS = 5  # that running requests get once the server is told to stop


def create_app(frontend: Frontend, model_name: str) -> FastAPI:
    """The app closes the engine when it stops."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        frontend.client.close()

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {shown(request.url.path)}."
            return json_response(error_body(message, error.status_code), error.status_code)
        return json_response(*describe_error(error))

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (PlaitError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    app.include_router(native_routes(frontend))
    app.include_router(openai_routes(frontend, model_name))
    return app


def serve(
    config: EngineConfig,
    host: str,
    port: int,
    model_name: str | None,
    watchdog_seconds: float,
    on_ready: Callable[[Frontend, str], None],
) -> None:
    """Runs until interrupted. `on_ready` is given the server's URL."""
    with _bind(host, port) as listener:  # first, so that a port in use is reported before a long load
        frontend = Frontend(config, ProcessLink(watchdog_seconds))
        app = create_app(frontend, model_name or config.model_path)
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        listener.listen(settings.backlog)
        on_ready(frontend, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(settings).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns off Nagle's delay only for sockets that name TCP as their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
        ) from None
    return listener
