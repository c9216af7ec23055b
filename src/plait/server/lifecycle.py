"""A server from launch to exit."""

import gc
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.engine.quota import SERVER_QUOTA
from plait.protocol.errors import EngineError
from plait.protocol.messages import Failed
from plait.server.app import create_app
from plait.server.gate import STOPPING, Gate
from plait.server.listener import Listener

_FAREWELL_SECONDS = 1  # for the errors of unfinished requests to be sent
_POLL_SECONDS = 0.05


def serve(config: EngineConfig, settings: ServerConfig, on_ready: Callable[[Frontend, str], None]) -> None:
    """Runs until SIGINT or SIGTERM. `on_ready` is given the server's URL."""
    listener = Listener(settings)  # first, so that a port in use is reported before a long load
    handlers = {kind: signal.signal(kind, signal.default_int_handler) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            frontend = Frontend(config, ProcessLink(settings.watchdog_timeout), SERVER_QUOTA)
            try:
                listener.gate.app = create_app(frontend, settings)
                gc.freeze()  # or a full collection would walk all that was imported, while streams wait
                on_ready(frontend, listener.url)
                _watch(listener, frontend)
            finally:
                _drain(listener.gate, settings.drain_timeout)
                frontend.client.deliver(Failed(STOPPING))
                frontend.close()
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


def _drain(gate: Gate, seconds: float) -> None:
    """The port stays open, so that probes and new requests get a 503."""
    gate.stopping, deadline = True, time.monotonic() + seconds
    with suppress(KeyboardInterrupt):  # a second signal ends the wait
        while gate.inside and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
