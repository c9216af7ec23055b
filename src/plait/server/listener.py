"""The port, served from a thread, so that it answers while the main thread loads the model and waits for signals."""

import socket
import threading

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from plait.protocol.errors import ConfigError, shown
from plait.server.errors import error_body
from plait.server.http import json_response

_IDLE_SECONDS = 120  # longer than clients and proxies keep a connection, so that none reuses one as it closes


class Listener:
    """Answers 503 until it is given an `app`."""

    def __init__(self, host: str, port: int) -> None:
        self.app: ASGIApp = json_response(error_body("The model is still loading; try again shortly.", 503), 503)
        self.stopped = threading.Event()
        listening = _listen(host, port)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"
        settings = uvicorn.Config(
            self._answer, interface="asgi3", lifespan="off", log_level="warning", timeout_keep_alive=_IDLE_SECONDS
        )
        self._server = uvicorn.Server(settings)
        threading.Thread(target=self._run, args=(listening,), name="plait-http", daemon=True).start()

    def stop(self, seconds: float) -> None:
        """Takes no more requests, and waits at most this long for the running ones."""
        self._server.should_exit = True
        self.stopped.wait(seconds)

    def _run(self, listening: socket.socket) -> None:
        try:
            with listening:
                self._server.run([listening])
        finally:
            self.stopped.set()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


def _listen(host: str, port: int) -> socket.socket:
    if not host or not (host.isascii() and host.isprintable()):  # to the system, an empty host means every address
        raise ConfigError(f"--host cannot be {shown(host)}; give an address such as 127.0.0.1, or 0.0.0.0 for all.")
    # asyncio turns off Nagle's delay only for sockets that name TCP as their protocol.
    tcp = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        tcp.bind((host, port))
        tcp.listen()
    except OSError as error:
        tcp.close()
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
        ) from None
    return tcp
