"""A server from launch to exit."""

import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.engine.quota import SERVER_QUOTA
from plait.protocol.errors import EngineError
from plait.protocol.limits import Limits
from plait.protocol.messages import Failed
from plait.server.app import create_app
from plait.server.gate import STOPPING, Gate
from plait.server.listener import Listener

OnReady = Callable[[dict[str, Any], Limits, str], None]  # of the engine's info, its limits and the server's URL

_FAREWELL_SECONDS = 1  # for the errors of unfinished requests to be sent
_POLL_SECONDS = 0.05


def serve(config: EngineConfig, settings: ServerConfig, on_ready: OnReady) -> None:
    """Runs until SIGINT or SIGTERM."""
    with listening(settings) as listener:
        frontend = Frontend(config, ProcessLink(settings.watchdog_timeout), SERVER_QUOTA)
        try:
            listener.gate.app = create_app(frontend, settings)
            gc.freeze()  # or a full collection would walk all that was imported, while streams wait
            on_ready(frontend.info(), frontend.ready.limits, listener.url)
            watch(listener, lambda: frontend.client.failure)
        finally:
            drain(listener.gate, settings.drain_timeout)
            frontend.client.deliver(Failed(STOPPING))
            frontend.close()


@contextmanager
def listening(settings: ServerConfig) -> Iterator[Listener]:
    """Opens the port, so that one in use is reported before a long load. SIGINT and SIGTERM end the block."""
    listener = Listener(settings)
    handlers = {kind: signal.signal(kind, signal.default_int_handler) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            yield listener
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
        listener.stop(_FAREWELL_SECONDS)


def watch(listener: Listener, failed: Callable[[], Failed | None] = lambda: None) -> None:
    """A server whose engine has failed stays up, to tell probes and clients why."""
    reported = False
    while not listener.stopped.wait(_POLL_SECONDS):
        if (failure := failed()) and not reported:
            logging.getLogger(__name__).error("error: %s", failure.message)
            reported = True
    raise EngineError("The HTTP server stopped by itself; restart it.")


def drain(gate: Gate, seconds: float) -> None:
    """The port stays open, so that probes and new requests get a 503."""
    gate.stopping, deadline = True, time.monotonic() + seconds
    with suppress(KeyboardInterrupt):  # a second signal ends the wait
        while gate.inside and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
