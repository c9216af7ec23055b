"""What a request passes before its route: its origin, the API key, and whether the server is serving yet, or still."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from plait.config.server import ServerConfig
from plait.server.errors import Fault
from plait.server.operations import ADMIN_ROUTES, PROBES
from plait.server.page import chat_page

STOPPING = "The server is shutting down; send the request again once it is back."


class Gate:
    def __init__(self, settings: ServerConfig) -> None:
        self.app: ASGIApp | None = None  # once the model has loaded
        self.stopping = False
        self.inside = 0  # requests
        admin = [settings.admin_api_key] if settings.admin_api_key else []
        self._keys = [_digest(key.encode()) for key in (*settings.api_keys, *admin)] if settings.api_keys else []
        self._admin_keys = [_digest(key.encode()) for key in admin] or self._keys
        self.entrance = CORSMiddleware(self, settings.allowed_origins, allow_methods=["*"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self.app
        keys = [] if path in (*PROBES, "/metrics") else self._admin_keys if path in ADMIN_ROUTES else self._keys
        if keys and not _has_key(Headers(scope=scope), keys):
            message = "This route needs an API key; send a valid one as `Authorization: Bearer KEY` or `x-api-key`."
            # A browser cannot send one for the page itself, which therefore comes with the refusal and asks for it.
            app = chat_page(401) if path == "/" else Fault(401, message, "invalid_api_key").response(path)
            app.headers["WWW-Authenticate"] = "Bearer"
        elif app is None:
            app = Fault(503, "The model is still loading; try again shortly.").response(path)
        elif self.stopping and path not in ("/metrics", "/abort_request"):
            app = Fault(503, STOPPING).response(path)
        self.inside += 1
        try:
            await app(scope, receive, send)
        finally:
            self.inside -= 1


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so comparing them takes the same time for any key."""
    return hashlib.sha256(key).digest()


def _has_key(headers: Headers, keys: Sequence[bytes]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return sum(hmac.compare_digest(_digest(text.encode("latin-1")), key) for text in given for key in keys) > 0
