"""What a round of speculation costs in plain decode steps, with random weights at real shapes.

    python benchmarks/rounds.py gemma-4-31b:assistant gemma-4-e2b:assistant jet-nemotron-2b:lookup

A drafter is `lookup`, `assistant`, `built-in` or another preset. The plain step is timed in an engine without one.
"""

import argparse
import gc
import json
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from plait.bench.run import preset_folder
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.engine.core import Core
from plait.engine.loop import core_for
from plait.protocol.params import SamplingParams
from plait.protocol.request import Request
from plait.runner.load import load_runner

WARM_UP, STEPS, REPEATS = 8, 40, 3
ASSISTANTS = {  # width, MLP width, heads, and whether it has the centroid head
    "gemma-4-e2b": (256, 2048, 4, True),
    "gemma-4-e4b": (256, 2048, 4, True),
    "gemma-4-12b": (1024, 8192, 16, False),
    "gemma-4-26b-a4b": (1024, 8192, 16, False),
    "gemma-4-31b": (1024, 8192, 32, False),
}


def write_assistant(preset: str, target: str, folder: str) -> str:
    config, (width, inner, heads, clustered) = json.loads(Path(target, "config.json").read_text()), ASSISTANTS[preset]
    text = {**config, "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    text |= {"num_hidden_layers": 4, "sliding_window_pattern": 4, "hidden_size_per_layer_input": 0}
    text["enable_moe_block"] = False
    outer = {"architectures": ["Gemma4AssistantForCausalLM"], "backbone_hidden_size": config["hidden_size"]}
    outer |= {"use_ordered_embeddings": clustered, "text_config": text}
    Path(folder, "config.json").write_text(json.dumps(outer))
    return folder


def start(options: dict[str, Any]) -> Core:
    gc.collect()
    runner = load_runner(draw_up(EngineConfig.parse({"load_format": "dummy", **options})))
    return core_for(runner, share_prefixes=False)


@contextmanager
def decoding(core: Core, requests: int, prompt: int) -> Iterator[None]:
    """That many greedy requests, past their prompts and far from their ends."""
    draw, scheduler = random.Random(0), core.scheduler
    for key in range(requests):
        ids = [draw.randrange(10_000) for _ in range(prompt)]
        scheduler.add(Request(key=key, prompt=ids, params=SamplingParams(temperature=0), max_tokens=4000))
    while scheduler.waiting or any(run.confirmed < prompt for run in scheduler.running):
        assert not core.step() and not any(waiting.preemptions for waiting in scheduler.waiting), "they do not fit"
    for _ in range(WARM_UP):
        core.step()
    yield
    assert len(scheduler.running) == requests and not any(run.sequence.preemptions for run in scheduler.running)
    scheduler.abort(list(range(requests)))
    core.drain()


@torch.inference_mode()
def time_steps(core: Core, requests: int, prompt: int) -> tuple[float, float]:
    """The median seconds of a step, from schedule to record; and the tokens that a request gained in one."""
    seconds = []
    for _ in range(REPEATS):
        with decoding(core, requests, prompt):
            before, started = sum(run.confirmed for run in core.scheduler.running), time.perf_counter()
            for _ in range(STEPS):
                core.step()
            seconds.append((time.perf_counter() - started) / STEPS)
            gained = sum(run.confirmed for run in core.scheduler.running) - before
    return statistics.median(seconds), gained / STEPS / requests


def options_of(pair: str, stack: ExitStack) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the target, and for its drafter."""
    preset, _, drafter = pair.partition(":")
    target = stack.enter_context(preset_folder(preset))
    if algorithm := {"lookup": "NGRAM", "built-in": "NEXTN"}.get(drafter):
        return {"model_path": target}, {"speculative_algorithm": algorithm}
    if drafter == "assistant":
        folder = write_assistant(preset, target, stack.enter_context(TemporaryDirectory()))
    else:
        folder = stack.enter_context(preset_folder(drafter))
    return {"model_path": target}, {"speculative_draft_model_path": folder}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="+", metavar="TARGET:DRAFTER")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--topk", type=int, default=1)
    given = parser.parse_args()
    for pair in given.pairs:
        with ExitStack() as stack:
            plain, drafter = options_of(pair, stack)
            plain["max_running_requests"] = max(given.requests)
            drafter |= {"speculative_num_steps": given.steps, "speculative_eagle_topk": given.topk}
            times = []
            for options in (plain, plain | drafter):
                core = start(options)
                times.append([time_steps(core, requests, given.prompt) for requests in given.requests])
                del core
        for requests, (step, _), (whole, tokens) in zip(given.requests, *times, strict=True):
            print(
                f"{pair}, {requests} at once: a step takes {step * 1e3:.2f} ms and a round {whole * 1e3:.2f} ms, "
                f"which is {whole / step:.2f} steps ({tokens:.1f} tokens a round)",
                flush=True,
            )


if __name__ == "__main__":
    main()
