"""The port, served from a thread, so that it answers while the main thread loads the model and waits for signals."""

import socket
import ssl
import threading

import uvicorn

from plait.config.server import ServerConfig
from plait.protocol.errors import ConfigError, shown
from plait.server.gate import Gate

_IDLE_SECONDS = 120  # longer than clients and proxies keep a connection, so that none reuses one as it closes


class Listener:
    """Answers 503 until its `gate` is given an app."""

    def __init__(self, settings: ServerConfig) -> None:
        self.gate, self.stopped, host = Gate(settings), threading.Event(), settings.host
        _check_certificate(settings)
        listening = _listen(host, settings.port)
        scheme = "https" if settings.ssl_certfile else "http"
        self.url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"
        config = uvicorn.Config(
            self.gate.entrance,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="warning",
            timeout_keep_alive=_IDLE_SECONDS,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        self._server = uvicorn.Server(config)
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


def _check_certificate(settings: ServerConfig) -> None:
    try:
        if settings.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, "")
    except OSError as error:
        raise ConfigError(
            f"The TLS certificate or its key cannot be loaded ({error}); "
            "give --ssl-certfile and --ssl-keyfile as matching PEM files with no password."
        ) from None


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
