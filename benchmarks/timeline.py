"""Where a GPU's time goes in the workloads of `plait bench`, with random weights.

    python benchmarks/timeline.py qwen3-0.6b llama-3.2-1b llama-3.1-8b

Where kernels overlap, the time counts for the one that ends first. Shares are of the wall time under the profiler.
"""

import argparse
import re
import time
from collections import Counter

from torch.profiler import ProfilerActivity, profile

from plait import Engine
from plait.bench.run import converse, preset_folder
from plait.bench.workloads import USUAL, Workload, named_workload

KINDS = {
    "products": r"_one_row|_few_rows|_described|packed_row|ready|nvjet|gemm|cutlass|splitK",
    "attention": r"decode$|merge$|prefill$|rotate$",
    "sampling": r"_race|_final|_cutoff|_commit",
    "other": "",
}


def run(engine: Engine, workload: Workload, repeat: int) -> float:
    turns = workload.fresh_turns(repeat, 1 << 15)
    engine.flush_cache()
    started = time.perf_counter()
    converse(engine, turns, workload.temperature)
    return time.perf_counter() - started


def timeline(engine: Engine, workload: Workload) -> tuple[float, float, Counter[str]]:
    """Seconds: in all, from the first kernel to the last, and for each kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds = run(engine, workload, 1)
    events = (event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA")
    kernels, spent = sorted((event.end_ns(), event.start_ns(), event.name()) for event in events), Counter[str]()
    first = last = kernels[0][1]
    for end, start, name in kernels:
        spent[name] += (end - max(start, last)) / 1e9
        last = end
    return seconds, (last - first) / 1e9, spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--workload", action="append")
    given = parser.parse_args()
    for preset in given.presets:
        with preset_folder(preset) as folder, Engine(folder, load_format="dummy") as engine:
            run(engine, named_workload("prefill", None), 0)  # to warm up
            for workload in (named_workload(name, None) for name in given.workload or USUAL):
                (seconds, span, spent), kinds = timeline(engine, workload), Counter[str]()
                for name, own in spent.items():
                    kinds[next(kind for kind, pattern in KINDS.items() if re.match(f".*({pattern})", name))] += own
                kinds |= {"gaps": span - spent.total(), "before and after": seconds - span}
                print(f"{preset} {workload.name}: {seconds * 1e3:.1f} ms")
                print("  " + ", ".join(f"{kind} {own / seconds:.1%}" for kind, own in kinds.items()))
                print(
                    "  " + ", ".join(f"{name[:28]} {own * 1e3:.1f}" for name, own in spent.most_common(12)), flush=True
                )


if __name__ == "__main__":
    main()
