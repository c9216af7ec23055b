"""`plait serve --dp-size`: the plain server's port in this process, and the replicas on a Ray of its own."""

import gc
import logging
import re
import time
from contextlib import suppress

from ray import serve as ray_serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from plait.cluster.machine import check_placement, share_machine
from plait.cluster.relay import Relay
from plait.cluster.serve import replicas
from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.protocol.errors import ConfigError, EngineError
from plait.server.lifecycle import OnReady, drain, listening, watch

_NAME = "plait"
_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 15  # for the errors of unfinished requests to come back
_CONTROLLER_SECONDS = 2  # to end the replicas, which have stopped already, and would end with Ray anyway


def serve(config: EngineConfig, settings: ServerConfig, on_ready: OnReady) -> None:
    """Runs until SIGINT or SIGTERM."""
    with listening(settings) as listener:
        check_placement(config)
        with share_machine(config, settings.dp_size) as fitted:
            handle = _deploy(fitted, settings)
            (info, limits), *_ = handle.broadcast("describe").results()
            try:
                listener.gate.app = Relay(handle, settings)
                gc.freeze()
                on_ready(info, limits, listener.url)
                watch(listener)
            finally:
                drain(listener.gate, settings.drain_timeout)
                with suppress(RayError, RayServeException, TimeoutError):
                    handle.broadcast("stop").results(timeout_s=_FAREWELL_SECONDS)
                drain(listener.gate, _FAREWELL_SECONDS)
                # Ray crashes if it is shut down while another thread calls it, as the relay's and the router's do.
                listener.stop(1)
                _end_serve()


def _end_serve() -> None:
    """A signal to the whole process group ends Ray too. `ray_serve.shutdown` would then wait for 30 seconds."""
    with suppress(RayError):
        ray_serve.context._get_global_client().shutdown(timeout_s=_CONTROLLER_SECONDS)


def _deploy(config: EngineConfig, settings: ServerConfig) -> DeploymentHandle:
    """Waits until every replica is up. Serve would retry one that cannot start, and print tracebacks."""
    level = "INFO" if settings.log_level == "debug" else "CRITICAL"
    logging.getLogger("ray.serve").setLevel(level)
    logs = {"log_level": level, "enable_access_log": False}
    ray_serve.start(proxy_location="Disabled", logging_config=logs)
    # The gate does the draining.
    application = replicas(config, settings, logging_config=logs, graceful_shutdown_timeout_s=_FAREWELL_SECONDS)
    target = ray_serve.RunTarget(application, _NAME, route_prefix=None)
    [handle] = ray_serve.run_many([target], wait_for_applications_running=False)
    while (status := ray_serve.status().applications[_NAME]).status != "RUNNING":
        report = "\n".join([status.message, *(deployment.message for deployment in status.deployments.values())])
        if own := re.search(r"^plait\.protocol\.errors\.\w+: (.+)", report, re.MULTILINE):
            raise ConfigError(own[1])
        if "failed to start" in report or status.status == "DEPLOY_FAILED":
            raise EngineError(f"A replica could not start: {report.strip().splitlines()[-1]}")
        time.sleep(_POLL_SECONDS)
    return handle
