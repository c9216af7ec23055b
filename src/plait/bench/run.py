"""Times workloads through `Engine.generate`."""

import json
import statistics
import time
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.bench.limits import Hardware, measure_hardware, rate_limit
from plait.bench.workloads import USUAL, Turn, Workload, named_workload
from plait.config.describe import describe_named
from plait.config.engine import EngineConfig
from plait.config.families import all_presets
from plait.config.support import choose_implementation
from plait.engine.engine import Engine
from plait.protocol.errors import ConfigError, unknown_name
from plait.runner.device import choose_device


@dataclass(frozen=True)
class Measurement:
    workload: str
    tokens_per_second: float  # at the median time
    limit: float
    seconds: list[float]
    reused: float | None  # in conversations, the least share of the reusable tokens that a run took from the cache


@dataclass(frozen=True)
class Report:
    hardware: Hardware
    dtype: str
    measurements: list[Measurement]


@contextmanager
def preset_folder(name: str) -> Iterator[str]:
    """A model folder that holds only the preset's config."""
    configs = all_presets()
    if name.lower() not in configs:
        raise ConfigError(unknown_name("preset", name, configs))
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(configs[name.lower()]))
        yield folder


def run_benchmark(options: Mapping[str, Any], names: Sequence[str], repeats: int, requests: int | None) -> Report:
    workloads = [named_workload(name, requests) for name in names or USUAL]
    options = {**options, "skip_tokenizer_init": True}
    config = EngineConfig.parse(options)
    spec = choose_implementation(describe_named(config), config).spec
    for workload in workloads:
        _check_fit(workload, min(spec.context_length, config.max_total_tokens or spec.context_length))
    with Engine(**options) as engine:
        runs = [_repeat(engine, workload, spec.vocab_size, repeats) for workload in workloads]
    hardware, measurements = measure_hardware(device := choose_device(config.device), spec), []
    gpus = config.tp_size if device.type == "cuda" else 1
    for load, (seconds, reused) in zip(workloads, runs, strict=True):
        rate = load.tokens / statistics.median(seconds)
        measurements.append(Measurement(load.name, rate, rate_limit(spec, load, hardware, gpus), seconds, reused))
    return Report(hardware, spec.dtype, measurements)


def _check_fit(workload: Workload, room: int) -> None:
    """Before anything runs, so that minutes of measuring are not lost to a later workload."""
    if (longest := workload.longest) > room:
        raise ConfigError(
            f"The {workload.name} workload needs {longest} tokens for one request, but the model and its options "
            f"allow {room}; raise --context-length, or choose others with --workload."
        )


def _repeat(engine: Engine, workload: Workload, vocabulary: int, repeats: int) -> tuple[list[float], float | None]:
    """The seconds of each repeat, after one that warms up and is not counted, and `Measurement.reused`."""
    seconds, shares = [], []
    for repeat in range(1 + repeats):
        turns = workload.fresh_turns(repeat, vocabulary)
        engine.flush_cache()
        started = time.perf_counter()
        served = converse(engine, turns, workload.temperature)
        seconds.append(time.perf_counter() - started)
        if len(turns) > 1:
            shares.append(reused_share(served))
    return seconds[1:], min(shares[1:], default=None)


def converse(engine: Engine, turns: list[Turn], temperature: float) -> list[tuple[list[int], int]]:
    """Each prompt that was sent, and how many of its tokens came from the cache."""
    histories: list[list[int]] = [[] for _ in turns[0].texts]
    served: list[tuple[list[int], int]] = []
    for turn in turns:
        prompts = [history + text for history, text in zip(histories, turn.texts, strict=True)]
        params = [{"max_new_tokens": count, "temperature": temperature, "ignore_eos": True} for count in turn.outputs]
        results = engine.generate(input_ids=prompts, sampling_params=params)
        assert [len(result["output_ids"]) for result in results] == turn.outputs
        histories = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]
        served += zip(prompts, (result["meta_info"]["cached_tokens"] for result in results), strict=True)
    return served


def reused_share(served: list[tuple[list[int], int]]) -> float:
    """Of each prompt's longest prefix that an earlier prompt has too. A hit past that earns nothing."""
    earlier: list[list[int]] = []
    reused = reusable = 0
    for prompt, cached in served:
        place = bisect(earlier, prompt)  # in sorted order, the closest prompt is a neighbour
        longest = max((_common(prompt, other) for other in earlier[max(place - 1, 0) : place + 1]), default=0)
        earlier.insert(place, prompt)
        reused, reusable = reused + min(cached, longest), reusable + longest
    return reused / reusable


def _common(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
