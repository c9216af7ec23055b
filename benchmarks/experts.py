"""Experts, latent attention and n-gram tables on a GPU, with random weights at real shapes.

python benchmarks/experts.py spread qwen3-30b-a3b gemma-4-26b-a4b longcat-flash-lite
python benchmarks/experts.py tables longcat-flash-lite
python benchmarks/experts.py latent 16 32 128
"""

import argparse
import gc
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from rounds import decoding, time_steps
from torch import Tensor

from plait.bench.limits import measure_bandwidth
from plait.bench.run import preset_folder
from plait.config.blueprint import Blueprint, draw_up
from plait.config.engine import EngineConfig
from plait.config.latent import LatentShape
from plait.config.memory import PAGE
from plait.engine.core import Core
from plait.engine.loop import core_for
from plait.ops.cuda import CUDA, latent
from plait.ops.interface import Ops
from plait.ops.reference.experts import route
from plait.ops.types import Attend, Batch, Grams, Latent, Layout, Mixture, Norm, PagedKV, Shape, Table
from plait.protocol.limits import Limits
from plait.runner.load import load_runner
from plait.state.table import TokenTable

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
LAYERS = 8  # that a timed graph goes through, so that no cache holds its inputs


def blueprint_of(preset: str) -> Blueprint:
    with preset_folder(preset) as folder:
        return draw_up(EngineConfig(model_path=folder, load_format="dummy"))


def start(preset: str, ops: Ops) -> Core:
    gc.collect()
    return core_for(load_runner(blueprint_of(preset), ops), share_prefixes=False)


def replay_seconds(work: Callable[[int], object], between: Callable[[], object] = lambda: None) -> float:
    """Of one call, which is told its layer: the median of nine replays."""
    between()
    work(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for layer in range(LAYERS):
            work(layer)
    seconds = []
    for _ in range(9):
        between()
        torch.cuda._sleep(1 << 19)  # so that the host has queued the graph before the clock starts
        started = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        graph.replay()
        ended = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        ended.synchronize()
        seconds.append(started.elapsed_time(ended) / 1e3 / LAYERS)
    return statistics.median(seconds)


def spread(preset: str) -> None:
    """The experts that a layer reads in a step, beside what even choices would give."""
    read: dict[int, list[int]] = defaultdict(list)

    def counting(x: Tensor, rows: Tensor, mixture: Mixture, residual: Tensor | None) -> Tensor:
        norm = mixture.router.norm or mixture.norm
        ids, _ = route(CUDA.norm(x, norm) if norm else x, mixture.router)
        read[len(x)].append(len(ids[(ids >= 0) & (ids < mixture.router.routing.experts)].unique()))
        return CUDA.experts(x, rows, mixture, residual)

    core = start(preset, replace(CUDA, name="without graphs", experts=counting))
    for requests, prompt in ((1, 100), (16, 512), (128, 512)):
        with decoding(core, requests, prompt):
            pass
    routing = blueprint_of(preset).target.spec.routing
    for tokens, what in ((1, "a decode"), (16, "16 decodes"), (128, "128 decodes"), (100, "a prompt of 100")):
        even = routing.experts * (1 - (1 - routing.chosen / routing.choices) ** tokens)
        print(f"{preset}, {what}: {statistics.mean(read[tokens]):.1f} experts a layer, of {even:.1f} if even")


def tables(preset: str) -> None:
    """The whole kernel that hashes and reads, on new random tokens each time, beside a decode step."""
    seen: list[Grams] = []

    def noting(batch: Batch, table: Table, grams: Grams) -> Tensor:
        seen.append(grams)
        return CUDA.ngrams(batch, table, grams)

    core = start(preset, replace(CUDA, ngrams=noting))
    size = sum(table.nbytes for table in seen[0].tables)
    print(f"{preset}: {size / 1e9:.1f} GB of tables on {seen[0].tables[0].device}")
    print(f"  the longest request that fits has {core.runner.limits.request_tokens:,} tokens")
    for requests in (1, 128):
        (step, _), (table, batch) = time_steps(core, requests, 128), decodes(requests, 128)
        layers = [replace(table.table, tokens=table.table.tokens.clone()) for _ in range(LAYERS)]
        kernel = replay_seconds(
            lambda layer, batch=batch, layers=layers: CUDA.ngrams(batch, layers[layer], seen[0]),
            lambda layers=layers: [own.tokens.random_(100_000) for own in layers],
        )
        print(f"  {requests} at once: {kernel * 1e6:.1f} us of a step's {step * 1e3:.2f} ms, {kernel / step:.2%}")


def decodes(sequences: int, length: int) -> tuple[TokenTable, Batch]:
    """Their pages are shuffled."""
    tables, pages = (
        TokenTable(Limits(slabs=1, rows=256, step_tokens=1, request_tokens=length), 1, DEVICE),
        length // PAGE,
    )
    tables.pages[0][1 : sequences + 1, :pages] = 1 + torch.randperm(sequences * pages).view(sequences, pages)
    tables.table.lengths[1:] = length
    numbers = torch.arange(257, dtype=torch.int32, device=DEVICE)
    layout = Layout(numbers.new_full((3,), sequences), numbers[:-1] + 1, numbers[:-1] * 0, numbers)
    return tables, CUDA.prepare(layout, tables.table, Shape(sequences, sequences, False))


def latent_decode(heads_given: str, sequences: int = 32, length: int = 4096) -> None:
    heads, shape, (table, batch) = int(heads_given), LatentShape(512, 128, 64, 128), decodes(sequences, length)

    def normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=DEVICE, dtype=DTYPE)

    arena = normal(1 + sequences * length // PAGE, LAYERS, 1, PAGE, 576)
    caches = [PagedKV(arena[:, layer], arena[:, layer], table.pages[0]) for layer in range(LAYERS)]
    attend, norm = Attend(0.04, normal(length, 64).float(), 32), Norm(normal(512), 1e-6)
    own = [Latent(shape, attend, True, norm, normal(heads, 256, 512) * 0.05) for _ in range(LAYERS)]
    q, absorbed, turned, kv = (normal(sequences, *more) for more in ((heads, 192), (heads, 512), (heads, 64), (576,)))
    alone = replay_seconds(
        lambda layer: latent.attend_absorbed(absorbed, turned, batch, caches[layer], own[layer], True)
    )
    whole = replay_seconds(lambda layer: CUDA.latent(q, kv, batch, caches[layer], own[layer]))
    bandwidth, size = measure_bandwidth(DEVICE), arena[1:, 0].nbytes
    print(
        f"{heads} heads: attention {alone * 1e6:.1f} us, {size / alone / bandwidth:.0%} of {bandwidth / 1e9:,.0f} "
        f"GB/s; the whole op {whole * 1e6:.1f} us, {(size + own[0].up.nbytes) / whole / bandwidth:.0%}"
    )


def main() -> None:
    measures = {"spread": spread, "tables": tables, "latent": latent_decode}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("subjects", nargs="+", metavar="PRESET_OR_HEADS")
    given = parser.parse_args()
    with torch.inference_mode():
        for subject in given.subjects:
            measures[given.measure](subject)


if __name__ == "__main__":
    main()
