"""Times workloads through `Engine.generate`."""

import json
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.bench.limits import Hardware, measure_hardware, rate_limit
from plait.bench.workloads import WORKLOADS, Workload
from plait.config.engine import EngineConfig
from plait.config.families import all_families
from plait.config.source import find_model
from plait.config.spec import describe
from plait.engine.engine import Engine
from plait.protocol.errors import ConfigError, unknown_name
from plait.runner.device import choose_device


@dataclass(frozen=True)
class Measurement:
    workload: str
    tokens_per_second: float  # at the median time
    limit: float
    seconds: list[float]


@dataclass(frozen=True)
class Report:
    hardware: Hardware
    dtype: str
    measurements: list[Measurement]


@contextmanager
def preset_folder(name: str) -> Iterator[str]:
    """A model folder that holds only the preset's config."""
    configs = {
        preset: {"architectures": family.architectures[:1], **shape}
        for family in all_families().values()
        for preset, shape in family.presets.items()
    }
    if name.lower() not in configs:
        raise ConfigError(unknown_name("preset", name, configs))
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(configs[name.lower()]))
        yield folder


def run_benchmark(options: Mapping[str, Any], names: Sequence[str], repeats: int, requests: int | None) -> Report:
    for name in names:
        if name not in WORKLOADS:
            raise ConfigError(unknown_name("workload", name, WORKLOADS))
    options = {**options, "skip_tokenizer_init": True}
    config = EngineConfig.parse(options)
    spec = describe(find_model(config.model_path).folder, config)
    workloads = [WORKLOADS[name](requests) for name in names or WORKLOADS]
    for workload in workloads:
        _check_fit(workload, min(spec.context_length, config.max_total_tokens or spec.context_length))
    with Engine(**options) as engine:
        times = [_time(engine, workload, spec.vocab_size, repeats) for workload in workloads]
    hardware = measure_hardware(choose_device(config.device), spec.dtype)
    measurements = [
        Measurement(load.name, load.tokens / statistics.median(seconds), rate_limit(spec, load, hardware), seconds)
        for load, seconds in zip(workloads, times, strict=True)
    ]
    return Report(hardware, spec.dtype, measurements)


def _check_fit(workload: Workload, room: int) -> None:
    """Before anything runs, so that minutes of measuring are not lost to a later workload."""
    longest = max(len(prompt) + output for prompt, output in zip(workload.prompts, workload.outputs, strict=True))
    if longest > room:
        raise ConfigError(
            f"The {workload.name} workload needs {longest} tokens for one request, but the model and its options "
            f"allow {room}; choose others with --workload."
        )


def _time(engine: Engine, workload: Workload, vocabulary: int, repeats: int) -> list[float]:
    """Seconds of each repeat, after one that warms up and is not counted."""
    params = [
        {"max_new_tokens": output, "temperature": workload.temperature, "ignore_eos": True}
        for output in workload.outputs
    ]
    seconds = []
    for repeat in range(1 + repeats):
        prompts = workload.fresh_prompts(repeat, vocabulary)
        engine.flush_cache()
        started = time.perf_counter()
        results = engine.generate(input_ids=prompts, sampling_params=params)
        seconds.append(time.perf_counter() - started)
        assert [len(result["output_ids"]) for result in results] == workload.outputs
    return seconds[1:]
