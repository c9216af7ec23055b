"""`plait serve --dp-size`: the plain server's port in this process, and the replicas on a Ray of its own."""

import gc
import logging
import os
import re
import time
from contextlib import suppress
from importlib.metadata import version

import psutil
import ray
from msgspec.structs import replace
from ray import serve as ray_serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from plait.cluster.connect import connect
from plait.cluster.relay import Relay
from plait.cluster.serve import check_placement, replicas
from plait.config.blueprint import Blueprint, draw_up
from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.engine.intake import preferred_params
from plait.protocol.errors import ConfigError, EngineError
from plait.runner.threads import thread_count
from plait.server.lifecycle import OnReady, drain, listening, watch

_NAME = "plait"
_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 15  # for the errors of unfinished requests to come back
_CONTROLLER_SECONDS = 2  # to end the replicas, which have stopped already, and would end with Ray anyway
_OBJECT_STORE_BYTES = 1 << 30  # only large bodies pass through it
_MOST_TOKENS = 1 << 22  # a tiny model has no use for its whole share


def serve(config: EngineConfig, settings: ServerConfig, on_ready: OnReady) -> None:
    """Runs until SIGINT or SIGTERM."""
    with listening(settings) as listener:
        check_placement(config)
        preferred_params(config)
        blueprint = draw_up(config)  # most mistakes show here, before Ray has started
        _prepare_environment(settings.dp_size)
        logging.getLogger(__name__).info("Starting Ray, for %d replicas", settings.dp_size)
        cpus = settings.dp_size * config.tp_size
        with connect(num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES):
            handle = _deploy(_fitted(blueprint, settings.dp_size, ray.cluster_resources()), settings)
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


def _prepare_environment(count: int) -> None:
    """Which Ray's processes inherit. They share the cores, and their log reads like the plain server's."""
    cores = thread_count(psutil.cpu_count(logical=False) or 1, beside_server=True)
    threads = str(max(cores // count, 1))
    usual = {"OMP_NUM_THREADS": threads, "RAY_COLOR_PREFIX": "0", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    os.environ.update({name: value for name, value in usual.items() if not os.environ.get(name)})


def _fitted(blueprint: Blueprint, count: int, resources: dict[str, float]) -> EngineConfig:
    """The config of each of `count` replicas that share this machine."""
    config, gpus = blueprint.config, int(resources.get("GPU", 0))
    if config.device.startswith("cuda") or (config.device == "auto" and gpus and "+cpu" not in version("torch")):
        if gpus < count * config.tp_size:
            raise ConfigError(
                f"{count} replicas need {count * config.tp_size} GPUs, but {gpus} are visible; "
                "lower --dp-size or --tp-size, or give --device cpu."
            )
        return config
    sized = config.max_total_tokens or config.mem_fraction_static or config.gpu_memory_utilization
    if count > 2 and not sized and blueprint.memory.groups:  # each would take a quarter of the same free memory
        slabs = int(resources["memory"] / 2 / count) // blueprint.memory.slab_bytes
        tokens = blueprint.memory.tokens_held(slabs, max(config.chunked_prefill_size or 0, 512))
        config = replace(config, max_total_tokens=min(max(tokens, 1), _MOST_TOKENS))
    return replace(config, device="cpu")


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
