"""What hybrid models gain on a GPU, with random weights.

python benchmarks/hybrids.py shared-layers gemma-4-e2b
python benchmarks/hybrids.py long-context jet-nemotron-2b qwen3-1.7b
"""

import argparse
import gc
import os
import time

import torch

from plait.bench.limits import measure_bandwidth
from plait.bench.run import preset_folder, run_benchmark
from plait.cache.slabs import SlabPool
from plait.config.blueprint import draw_up
from plait.config.cost import Cost
from plait.config.engine import EngineConfig
from plait.config.memory import PAGE, Place, pages_for
from plait.config.states import Recurrent, Windowed
from plait.protocol.params import SamplingParams
from plait.protocol.request import Request
from plait.protocol.step import Join, PageWrite, StepPlan
from plait.runner.load import load_runner
from plait.runner.runner import Runner

WARM_UP, STEPS = 8, 40


def shared_layers(folder: str, _: int) -> float:
    """`plait bench`'s prefill workload, as it is and with every layer run on every token."""
    rates = []
    for narrows in (True, False):
        Runner.narrows = narrows
        [measured] = run_benchmark({"model_path": folder, "load_format": "dummy"}, ["prefill"], 5, None).measurements
        rates.append(measured.tokens_per_second)
    print(f"  {rates[0]:,.0f} tokens/s, and {rates[1]:,.0f} without skipping: {rates[0] / rates[1]:.2f}x")
    return rates[0]


def long_context(folder: str, context: int) -> float:
    """Drives the runner directly, on as many sequences as the default arena holds. Their state is random numbers."""
    os.environ["PLAIT_ALLOW_LONGER_CONTEXT"] = "1"
    end = context + WARM_UP + STEPS
    config = EngineConfig(model_path=folder, load_format="dummy", context_length=end, max_running_requests=512)
    blueprint = draw_up(config)
    spec, runner = blueprint.target.spec, load_runner(blueprint)
    first = occupy(runner, context, end, spec.vocab_size)
    rows = [join.row for join in first.joins]
    runner.tables.update(first)
    plan = StepPlan(rows=rows, counts=[1] * len(rows), samples=list(range(len(rows))), longest=end)
    unseen, seen_at = None, []
    for _ in range(WARM_UP + STEPS):
        runner.forward(plan)
        if unseen:
            tokens = unseen.result().tokens
            seen_at.append(time.perf_counter())
        unseen = runner.sample()
    assert len({token for [token] in tokens}) > 1, "the logits are not finite"
    seconds = (seen_at[-1] - seen_at[WARM_UP - 1]) / (len(seen_at) - WARM_UP)
    unseen.result()
    device = runner.device
    del runner, unseen
    gc.collect()
    torch.cuda.empty_cache()
    cost, bandwidth = Cost(spec), measure_bandwidth(device)
    limit = len(rows) * bandwidth / (cost.weight_bytes(len(rows)) + len(rows) * cost.state_bytes(context - 1, context))
    print(
        f"  {len(rows)} sequences, {seconds * 1e3:.2f} ms a step: {len(rows) / seconds:,.0f} tokens/s of {limit:,.0f}"
    )
    return len(rows) / seconds


def occupy(runner: Runner, context: int, end: int, vocabulary: int) -> StepPlan:
    """A plan that seats sequences of `context` tokens, each on pages of its own that hold random numbers."""
    memory, plan = runner.arena.plan, StepPlan()
    pool, tokens = SlabPool(memory, runner.limits.slabs), torch.randint(vocabulary, (context + runner.limits.rows,))
    spans = []
    for state in (group.state for group in memory.groups):
        oldest = max(context - state.window, 0) // PAGE if isinstance(state, Windowed) else 0
        spans.append(range(1) if isinstance(state, Recurrent) else range(oldest, pages_for(end)))
    while len(plan.joins) < runner.limits.rows and pool.can_allocate([len(span) for span in spans]):
        row = len(plan.joins) + 1
        prompt = tokens[row : row + context].tolist()
        request = Request(key=row, prompt=prompt, params=SamplingParams(temperature=0), max_tokens=end - context)
        plan.joins.append(Join(row, request, prompt))
        plan.pages += [PageWrite(i, row, span.start, pool.allocate(i, len(span))) for i, span in enumerate(spans)]
    for place in {place for layer in memory.places for place in layer}:
        fill(runner, place, [page for write in plan.pages if write.group == place.group for page in write.pages])
    return plan


def fill(runner: Runner, place: Place, pages: list[int]) -> None:
    for view in runner.arena.views(place):
        for some in torch.tensor(pages, device=runner.device).split(max(1, (1 << 26) // view[0].numel())):
            view[some] = torch.randn(len(some), *view.shape[1:], dtype=view.dtype, device=view.device)


def main() -> None:
    measures = {"shared-layers": shared_layers, "long-context": long_context}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--context", type=int, default=65536, help="tokens in each sequence of long-context")
    arguments, rates = parser.parse_args(), []
    for preset in arguments.presets:
        print(preset)
        with preset_folder(preset) as folder, torch.inference_mode():
            rates.append(measures[arguments.measure](folder, arguments.context))
    if len(rates) == 2:
        print(f"ratio {rates[0] / rates[1]:.1f}")


if __name__ == "__main__":
    main()
