"""The options of the HTTP server, beside its engine's."""

from typing import Literal

import msgspec


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 30000
    served_model_names: tuple[str, ...] = ()  # replies carry the first; none: the model's path
    api_keys: tuple[str, ...] = ()
    admin_api_key: str | None = None  # which alone may then flush the cache and abort requests
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    allowed_origins: tuple[str, ...] = ("*",)
    metrics_names: Literal["sglang", "vllm"] = "sglang"
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    log_requests: bool = False  # with their bodies
    watchdog_timeout: float = 300
    drain_timeout: float = 30  # seconds that running requests get once the server is told to stop
