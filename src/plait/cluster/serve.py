"""The Ray Serve application, whose import path is `plait.cluster.serve:build`."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait.cluster.connect import keep_replica_on_loopback, require_ray
from plait.cluster.machine import check_placement
from plait.cluster.relay import Relay
from plait.cluster.replica import Replica
from plait.cluster.router import PrefixRouter
from plait.config.engine import EngineConfig
from plait.config.launch import launch_configs
from plait.config.logs import start_logging
from plait.config.server import ServerConfig
from plait.protocol.errors import ConfigError
from plait.server.gate import Gate

__all__ = ["build"]

_UNLIMITED = 1 << 16  # requests at once: an engine has a queue of its own, which knows priorities and prefixes
_REFUSED = {
    **dict.fromkeys(("host", "port", "ssl_certfile", "ssl_keyfile"), "Serve has the port; set it in http_options"),
    **dict.fromkeys(("api_key", "api_keys"), "Ray logs and shows them; set PLAIT_API_KEY in its environment"),
    "admin_api_key": "Ray logs and shows them; set PLAIT_ADMIN_API_KEY in its environment",
}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the flags of `plait serve`. The deployments are named `ingress` and `replica`."""
    require_ray()
    flags = {name.replace("-", "_"): value for name, value in args.items()}
    if name := next(filter(flags.__contains__, _REFUSED), None):
        raise ConfigError(f"{name} cannot be among the application's args, since {_REFUSED[name]}.")
    config, settings = launch_configs(flags)
    ingress = serve.deployment(Ingress, name="ingress", ray_actor_options={"num_cpus": 0}, **_shared_options(settings))
    return ingress.bind(replicas(config, settings), settings)


def replicas(config: EngineConfig, settings: ServerConfig, **options: Any) -> serve.Application:
    """They get GPUs unless the device is `cpu`: a cluster may have none until something asks for them."""
    check_placement(config)
    gpus = 0 if config.device == "cpu" else config.tp_size
    usual = _shared_options(settings) | {
        "num_replicas": settings.dp_size,
        "ray_actor_options": {"num_cpus": config.tp_size, "num_gpus": gpus},
        "request_router_config": RequestRouterConfig(
            request_router_class=PrefixRouter,
            request_router_kwargs={"max_running_requests": config.max_running_requests},
        ),
        "health_check_period_s": 1,
        "health_check_timeout_s": 10,  # Serve replaces a replica that misses three checks in a row
    }
    deployment = serve.deployment(Replica, name="replica", **usual | options)
    keyless = replace(settings, api_keys=(), admin_api_key=None, log_requests=False)  # all the relay's business
    return deployment.bind(replace(config, device="cuda" if gpus else "cpu"), keyless)


def _shared_options(settings: ServerConfig) -> dict[str, Any]:
    return {
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_timeout_s": settings.drain_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,  # a failed replica holds its GPUs for at least this long
        "logging_config": {"enable_access_log": False},
    }


class Ingress:
    """Serve's proxies choose a replica without reading the body, so requests come here first."""

    def __init__(self, replicas: DeploymentHandle, settings: ServerConfig) -> None:
        keep_replica_on_loopback()
        start_logging(settings.log_level)
        here = ServerConfig.parse({})  # a key counts whether it is set on this node or where the app was built
        admin = settings.admin_api_key or here.admin_api_key
        settings = replace(settings, api_keys=settings.api_keys or here.api_keys, admin_api_key=admin)
        self._gate = Gate(settings)
        self._gate.app = Relay(replicas, settings)

    async def __call__(self, request: Request) -> Response:
        return _Through(self._gate)


class _Through(Response):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"  # the application's route_prefix
        await self._gate.entrance({**scope, "path": path}, receive, send)
