"""The fastest that a device could run a workload, from its measured bandwidth and arithmetic rate."""

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from plait.bench.workloads import Workload
from plait.config.cost import Cost
from plait.config.spec import ModelSpec
from plait.ops import ops_for


@dataclass(frozen=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops_per_second: float


def measure_hardware(device: torch.device, spec: ModelSpec) -> Hardware:
    """Reading a block far larger than any cache, and a large product kept up until the clocks have settled."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return Hardware(name, measure_bandwidth(device), _arithmetic_rate(device, spec))


def rate_limit(spec: ModelSpec, workload: Workload, hardware: Hardware, gpus: int = 1) -> float:
    """Tokens/s if a turn's prompts ran as one step, and each later step read its weights and the state once.

    No token is computed twice, and several `gpus` spend no time on each other.
    """
    cost, seconds = Cost(spec, gpus), 0.0

    def step(flops: float, tokens: int) -> float:
        return max(flops / gpus / hardware.flops_per_second, cost.weight_bytes(tokens) / hardware.bytes_per_second)

    lengths = [0] * len(workload.turns[0].texts)
    cached = [0] + [workload.shared] * (len(lengths) - 1)
    for turn in workload.turns:
        prompts = [length + len(text) for length, text in zip(lengths, turn.texts, strict=True)]
        seconds += step(sum(map(cost.prompt_flops, cached, prompts)), sum(prompts) - sum(cached))
        lengths = [prompt + output for prompt, output in zip(prompts, turn.outputs, strict=True)]
        cached = [length - 1 for length in lengths]
        seconds += sum(map(cost.state_bytes, prompts, cached)) / hardware.bytes_per_second
        for done in range(1, max(turn.outputs)):
            rows = sum(output > done for output in turn.outputs)
            seconds += step(cost.decode_flops * rows, rows)
    return workload.tokens / seconds


def measure_bandwidth(device: torch.device) -> float:
    size = min(4 << 30, torch.cuda.mem_get_info(device)[0] // 2) if device.type == "cuda" else 512 << 20
    block = torch.rand(size // 4 // 4096, 4096, dtype=torch.float32, device=device)
    ops = ops_for(device)
    reads = (block.sum, partial(ops.linear, block[:1].clone(), ops.pack(block.shape, [block], False)))
    return block.nbytes / min(_seconds(read, device, 0.2) for read in reads)


def _arithmetic_rate(device: torch.device, spec: ModelSpec) -> float:
    side, ops = 8192 if device.type == "cuda" else 1024, ops_for(device)
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, spec.dtype))
    products = [partial(torch.nn.functional.linear, matrix, matrix)]
    if device.type == "cpu":  # where torch may be faster in float32
        products.append(partial(torch.nn.functional.linear, *[matrix.float()] * 2))
    form = spec.quantization and spec.quantization.format_of("")
    if form or device.type == "cpu":
        packed = ops.pack(matrix.shape, [ops.quantize(matrix, form) if form else matrix], False)
        products.append(partial(ops.linear, matrix, packed))
    if form and form.code == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        narrow, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=device)
        products.append(
            partial(torch._scaled_mm, narrow, narrow.T, one, one, out_dtype=matrix.dtype, use_fast_accum=True)
        )
    return 2 * side**3 / min(_seconds(product, device, 0.5) for product in products)


def _seconds(work: Callable[[], object], device: torch.device, duration: float) -> float:
    """Of one call, averaged over `duration` after as long a warm-up. Others may share a CPU, so there the best."""
    if device.type == "cpu":
        times, end = [], time.perf_counter() + 1
        while time.perf_counter() < end:
            times.append(timeit.timeit(work, number=1))
        return min(times)
    for _ in range(2):
        calls, started = 0, time.perf_counter()
        while time.perf_counter() - started < duration:
            for _ in range(10):
                work()
                calls += 1
            torch.cuda.synchronize(device)
        seconds = (time.perf_counter() - started) / calls
    return seconds
