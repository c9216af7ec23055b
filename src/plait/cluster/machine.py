"""`--dp-size` with no cluster: a Ray of the command's own, for engines that share this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from unittest.mock import patch

import psutil
import ray
from msgspec.structs import replace

from plait.cluster.connect import connect
from plait.config.blueprint import Blueprint, draw_up
from plait.config.engine import EngineConfig
from plait.engine.intake import preferred_params
from plait.protocol.errors import ConfigError
from plait.runner.threads import thread_count

_OBJECT_STORE_BYTES = 1 << 30  # only large bodies and a job's waiting rows pass through it
_MOST_TOKENS = 1 << 22  # a tiny model has no use for its whole share


def check_placement(config: EngineConfig) -> None:
    if config.device.startswith("cuda:"):
        raise ConfigError(
            "Ray gives each engine its GPUs, so leave out base_gpu_id and the device's number; "
            "choose among them with CUDA_VISIBLE_DEVICES."
        )


@contextmanager
def share_machine(config: EngineConfig, count: int) -> Iterator[EngineConfig]:
    """Starts Ray with room for `count` engines, and gives the config of each."""
    preferred_params(config)
    blueprint = draw_up(config)  # most mistakes show here, before Ray has started
    logging.getLogger(__name__).info("Starting Ray, for %d replicas", count)
    with (
        patch.dict(os.environ, _environment(count)),
        connect(num_cpus=count * config.tp_size, object_store_memory=_OBJECT_STORE_BYTES),
    ):
        yield _fitted(blueprint, count, ray.cluster_resources())


def _environment(count: int) -> dict[str, str]:
    """Which Ray's processes inherit. They share the cores, and their log reads like the plain server's."""
    cores = thread_count(psutil.cpu_count(logical=False) or 1, beside_server=True)
    threads = str(max(cores // count, 1))
    usual = {"OMP_NUM_THREADS": threads, "RAY_COLOR_PREFIX": "0", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    return {name: value for name, value in usual.items() if not os.environ.get(name)}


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
