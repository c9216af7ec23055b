"""The fastest that a device could run a workload, from its measured bandwidth and arithmetic rate."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from plait.bench.workloads import Workload
from plait.config.memory import ITEM_BYTES
from plait.config.spec import ModelSpec
from plait.config.states import Paged, Windowed
from plait.ops import ops_for
from plait.runner.load import survey_model


@dataclass(frozen=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops_per_second: float


def measure_hardware(device: torch.device, dtype_name: str) -> Hardware:
    """Reading a block far larger than any cache, and a large product kept up until the clocks have settled."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    # A CPU without 16-bit instructions multiplies faster in the wider type.
    dtypes = {dtype_name} if device.type == "cuda" else {dtype_name, "float32"}
    return Hardware(name, _bandwidth(device), max(_arithmetic_rate(device, dtype) for dtype in dtypes))


def rate_limit(spec: ModelSpec, workload: Workload, hardware: Hardware) -> float:
    """Tokens/s if all prompts ran as one step, and each later step read the weights and the cache once."""
    survey, _ = survey_model(spec)
    item = ITEM_BYTES[spec.dtype]
    layers = sum(math.prod(weight.shape) for weight in survey.weights.values() if weight.split is not None)
    head = spec.vocab_size * spec.hidden_size
    weight_seconds = (layers + head) * item / hardware.bytes_per_second

    lengths = [len(prompt) for prompt in workload.prompts]
    prompt_flops, cache_bytes = 2 * layers * sum(lengths) + 2 * head * len(lengths), 0
    for state in (state for states in spec.layers for state in states if isinstance(state, Paged | Windowed)):
        window = state.window if isinstance(state, Windowed) else spec.context_length
        for length, output in zip(lengths, workload.outputs, strict=True):
            prompt_keys = _keys_seen(length, window)
            prompt_flops += 4 * spec.heads * state.head_dim * prompt_keys
            decode_keys = _keys_seen(length + output - 1, window) - prompt_keys
            cache_bytes += state.planes * state.heads * state.head_dim * item * decode_keys

    seconds = max(prompt_flops / hardware.flops_per_second, weight_seconds) + cache_bytes / hardware.bytes_per_second
    for step in range(1, max(workload.outputs)):
        rows = sum(output > step for output in workload.outputs)
        seconds += max(2 * (layers + head) * rows / hardware.flops_per_second, weight_seconds)
    return workload.tokens / seconds


def _bandwidth(device: torch.device) -> float:
    size = min(4 << 30, torch.cuda.mem_get_info(device)[0] // 2) if device.type == "cuda" else 512 << 20
    block = torch.rand(size // 4 // 4096, 4096, dtype=torch.float32, device=device)
    reads = (block.sum, partial(ops_for(device).linear, block[:1].clone(), block))
    return block.nbytes / min(_seconds(read, device, 0.2) for read in reads)


def _arithmetic_rate(device: torch.device, dtype: str) -> float:
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    return 2 * side**3 / _seconds(partial(torch.nn.functional.linear, matrix, matrix), device, 0.5)


def _keys_seen(tokens: int, window: int) -> int:
    """By all of a sequence's first `tokens` queries together."""
    growing = min(tokens, window)
    return growing * (growing + 1) // 2 + (tokens - growing) * window


def _seconds(work: Callable[[], object], device: torch.device, duration: float) -> float:
    """Of one call, averaged over `duration` after as long a warm-up."""
    for _ in range(2):
        calls, started = 0, time.perf_counter()
        while time.perf_counter() - started < duration:
            for _ in range(10 if device.type == "cuda" else 1):
                work()
                calls += 1
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        seconds = (time.perf_counter() - started) / calls
    return seconds
