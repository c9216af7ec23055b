"""A server from launch to exit."""

import gc
import logging
import signal
from collections.abc import Callable
from contextlib import suppress

from plait.config.engine import EngineConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.engine.quota import SERVER_QUOTA
from plait.protocol.errors import EngineError
from plait.protocol.messages import Failed
from plait.server.app import create_app
from plait.server.listener import Listener

_FINISH_SECONDS = 5  # that running requests get once the server is told to stop
_FAREWELL_SECONDS = 1  # for their errors to be sent after that
_POLL_SECONDS = 0.2


def serve(
    config: EngineConfig,
    host: str,
    port: int,
    model_name: str | None,
    watchdog_seconds: float,
    on_ready: Callable[[Frontend, str], None],
) -> None:
    """Runs until SIGINT or SIGTERM. `on_ready` is given the server's URL."""
    listener = Listener(host, port)  # first, so that a port in use is reported before a long load
    handlers = {kind: signal.signal(kind, signal.default_int_handler) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            frontend = Frontend(config, ProcessLink(watchdog_seconds), SERVER_QUOTA)
            try:
                listener.app = create_app(frontend, model_name or config.model_path)
                gc.freeze()  # or a full collection would walk all that was imported, while streams wait
                on_ready(frontend, listener.url)
                _watch(listener, frontend)
            finally:
                _shut_down(listener, frontend)
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
        listener.stop(_FAREWELL_SECONDS)


def _watch(listener: Listener, frontend: Frontend) -> None:
    """A server whose engine has failed stays up, to tell probes and clients why."""
    reported = False
    while not listener.stopped.wait(_POLL_SECONDS):
        if (failure := frontend.client.failure) and not reported:
            logging.getLogger(__name__).error("error: %s", failure.message)
            reported = True
    raise EngineError("The HTTP server stopped by itself; restart it.")


def _shut_down(listener: Listener, frontend: Frontend) -> None:
    with suppress(KeyboardInterrupt):  # a second signal ends the wait
        listener.stop(_FINISH_SECONDS)
    frontend.client.deliver(Failed("The server is shutting down; send the request again once it is back."))
    frontend.client.close()
