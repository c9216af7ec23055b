"""Choosing the device, measuring its free memory, and placing lookup tables by that."""

import os
from pathlib import Path
from typing import Literal

import psutil
import torch

from plait.config.blueprint import Blueprint
from plait.config.engine import EngineConfig
from plait.config.sizing import tables_leave_room, usable_bytes
from plait.protocol.errors import ConfigError, size_text, unknown_name

_HOST_SPARE = 4 << 30  # beside pinned tables, for reading weights and compiling kernels
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def choose_device(name: str) -> torch.device:
    """Also makes a GPU the calling thread's current one."""
    if (index := _gpu_index(name)) is None:
        return torch.device("cpu")
    if index >= (count := torch.cuda.device_count()):
        raise ConfigError(
            f"The device {name} was asked for, but torch {torch.__version__} sees {count} GPUs; "
            "choose another device, or install a CUDA build of torch."
        )
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise ConfigError(f"{torch.cuda.get_device_name(index)} is older than the kernels allow; use the device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def shares_a_gpu() -> str:
    """If all ranks are to run on one GPU, over which library. That is slow, and serves only to check a split."""
    if (library := os.environ.get("PLAIT_RANKS_SHARE_GPU", "")) not in ("", "gloo", "nccl"):
        raise ConfigError(unknown_name("PLAIT_RANKS_SHARE_GPU", library, ("gloo", "nccl")))
    return library


def rank_device(config: EngineConfig, rank: int) -> torch.device:
    """The ranks take the GPUs in turn, from the one that the config names."""
    if (first := _gpu_index(config.device)) is None or config.tp_size == 1 or shares_a_gpu():
        return choose_device(config.device)
    if (end := first + config.tp_size) > (count := torch.cuda.device_count()):
        raise ConfigError(
            f"tp_size {config.tp_size} needs the GPUs {first} to {end - 1}, but torch sees {count}; "
            "lower it, or check CUDA_VISIBLE_DEVICES and base_gpu_id."
        )
    return choose_device(f"cuda:{first + rank}")


def _gpu_index(name: str) -> int | None:
    on_cpu = name == "cpu" or (name == "auto" and not torch.cuda.is_available())
    return None if on_cpu else int(name.partition(":")[2] or 0)


def usable_share(config: EngineConfig, device: torch.device) -> int:
    """The bytes that one rank may take of the device's."""
    sharing = config.tp_size if device.type == "cpu" or shares_a_gpu() else 1
    return usable_bytes(config, free_bytes(device), total_bytes(device)) // sharing


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    for limit, statistics, used in _CGROUP_FILES:  # a container may have far less than its machine
        try:
            usage = dict(line.split() for line in Path(statistics).read_text().splitlines())
            free = min(free, int(Path(limit).read_text()) - int(usage[used]))
        except (OSError, KeyError, ValueError):
            continue
    return free


def total_bytes(device: torch.device) -> int:
    """A CPU's memory is shared with everything else, so only what is free counts."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else free_bytes(device)


def table_home(
    blueprint: Blueprint, device: torch.device, tables: int, room: int
) -> Literal["device", "pinned", "mapped"]:
    """Where `tables` bytes of lookup tables go. A GPU takes them if they leave half the `room` beside the weights."""
    if device.type == "cpu":
        return "device" if blueprint.config.load_format == "dummy" else "mapped"
    if tables_leave_room(tables, room):
        return "device"
    if (everyones := tables * blueprint.target.ranks) + _HOST_SPARE > (free := free_bytes(torch.device("cpu"))):
        if tables < room:
            return "device"
        raise ConfigError(
            f"The model's {size_text(everyones)} of lookup tables fit neither beside its weights nor, with "
            f"{size_text(_HOST_SPARE)} to spare, in the {size_text(free)} of host memory that is free; free some."
        )
    return "pinned"
