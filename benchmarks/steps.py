"""What steps cost beside the model's arithmetic, with random weights.

python benchmarks/steps.py host      the host's time in a step, by part, without its wait for the device
python benchmarks/steps.py mixed     the pauses in streams while long prompts arrive
python benchmarks/steps.py filters   the offline workload with top_p and top_k
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import torch

from plait import Engine
from plait.bench.run import preset_folder
from plait.bench.workloads import offline
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.engine.loop import core_for
from plait.protocol.messages import Load, Progress
from plait.protocol.params import SamplingParams
from plait.protocol.request import Request
from plait.runner.load import load_runner
from plait.runner.pending import PendingStep

WARM_UP, STEPS = 48, 256
FILTERS = ({}, {"top_p": 0.9}, {"top_k": 50}, {"top_p": 0.9, "top_k": 50})


@torch.inference_mode()
def host(options: dict[str, Any], given: argparse.Namespace) -> None:
    runner = load_runner(draw_up(EngineConfig.parse({**options, "max_running_requests": given.requests})))
    runner.runs_ahead, core, spent = True, core_for(runner), Counter[str]()
    scheduler, [turn] = core.scheduler, offline(given.requests).turns

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started, value = time.perf_counter(), function(*arguments)
            spent[name] += time.perf_counter() - started
            return value

        return run

    for owner, name in ((scheduler, "schedule"), (runner, "forward"), (runner, "sample"), (scheduler, "record")):
        setattr(owner, name, timed(name, getattr(owner, name)))
    wait, read = timed("wait", lambda step: step.done and step.done.synchronize()), timed("read", PendingStep.result)
    PendingStep.result = lambda step: wait(step) or read(step)  # type: ignore[method-assign, assignment]
    report = timed("report", lambda outputs: msgspec.msgpack.encode(Progress(outputs, Load())))
    step = timed("all", lambda: report(core.step()))
    for streamed in (False, True):
        fields: dict[str, Any] = {"params": SamplingParams(temperature=0.6), "max_tokens": 2 * STEPS + given.requests}
        for key, text in enumerate(turn.texts):
            core.add(Request(key=key, prompt=text, incremental=streamed, **fields))
        while scheduler.waiting or any(run.bound < run.prefill for run in scheduler.running):
            step()
        for steps in (WARM_UP, STEPS):
            spent.clear()
            for _ in range(steps):
                step()
        assert len(scheduler.running) == given.requests, "they do not fit"
        ms = {name: seconds / STEPS * 1e3 for name, seconds in spent.items()}
        whole, waited = ms.pop("all"), ms.pop("wait")
        parts = ", ".join(f"{name} {part:.3f}" for name, part in ms.items())
        print(f"{'streaming' if streamed else 'plain'}: {whole - waited:.3f} ms in a step of {whole:.2f} ({parts})")
        core.abort(list(range(given.requests)))
        core.drain()


async def pauses(engine: Engine, given: argparse.Namespace, prompts: int) -> str:
    draw, times = random.Random(), [list[float]() for _ in range(given.streams)]

    async def stream(seen: list[float]) -> None:
        params = {"max_new_tokens": None, "ignore_eos": True}
        ids = draw.choices(range(10_000), k=128)
        async for _ in await engine.async_generate(input_ids=ids, sampling_params=params, stream=True):
            seen.append(time.perf_counter())

    async def first_token(delay: float, ids: list[int]) -> float:
        await asyncio.sleep(delay)
        started = time.perf_counter()
        await engine.async_generate(input_ids=ids, sampling_params={"max_new_tokens": 1})
        return time.perf_counter() - started

    texts = [draw.choices(range(10_000), k=given.prompt) for _ in range(1 + prompts)]
    streams = [asyncio.create_task(stream(seen)) for seen in times]
    while min(map(len, times)) < 8 and not any(task.done() for task in streams):
        await asyncio.sleep(0.01)
    await first_token(0, texts.pop())  # to warm up
    began, arrivals = time.perf_counter(), [first_token(i * given.every, text) for i, text in enumerate(texts)]
    _, *firsts = await asyncio.gather(asyncio.sleep(max(prompts, 2) * given.every), *arrivals)
    gaps = [after - before for seen in times for before, after in pairwise(seen) if before > began]
    assert not any(task.done() for task in streams), "a stream has ended"
    for task in streams:
        task.cancel()
    await asyncio.wait(streams)
    p50, p99, most = np.percentile(gaps, [50, 99, 100]) * 1e3
    waits = f"; first token after {np.median(firsts) * 1e3:.0f} ms, at most {max(firsts) * 1e3:.0f}" if firsts else ""
    return f"between tokens p50 {p50:.1f} ms, p99 {p99:.1f}, max {most:.1f}{waits}"


def mixed(options: dict[str, Any], given: argparse.Namespace) -> None:
    options = {**options, "incremental_streaming_output": True, "max_running_requests": 2 * given.streams}
    with Engine(**options) as engine:
        print("no arrivals:", asyncio.run(pauses(engine, given, 0)))
        print("by default:", asyncio.run(pauses(engine, given, given.prompts)), flush=True)
    with Engine(**options, chunked_prefill_size=given.prompt) as engine:
        print(f"chunked_prefill_size={given.prompt}:", asyncio.run(pauses(engine, given, given.prompts)))


def filters(options: dict[str, Any], given: argparse.Namespace) -> None:
    [turn] = offline(given.requests).turns
    with Engine(**options) as engine:
        for chosen in FILTERS:
            for outputs in ([4] * given.requests, turn.outputs):  # the first warms up
                params = [{"max_new_tokens": n, "temperature": 0.6, "ignore_eos": True, **chosen} for n in outputs]
                engine.flush_cache()
                started = time.perf_counter()
                engine.generate(input_ids=turn.texts, sampling_params=params)
            print(f"{chosen or 'plain'}: {sum(outputs) / (time.perf_counter() - started):,.0f} tokens/s", flush=True)


def main() -> None:
    commands = {command.__name__: command for command in (host, mixed, filters)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--preset", default="llama-3.2-1b")
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, in JSON")
    parser.add_argument("--requests", type=int, default=256, help="for host and filters")
    parser.add_argument("--streams", type=int, default=32, help="for mixed, as are those below")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=8192, help="tokens")
    parser.add_argument("--every", type=float, default=0.5, help="seconds")
    given = parser.parse_args()
    with preset_folder(given.preset) as folder:
        commands[given.command]({"model_path": folder, "load_format": "dummy", **given.options}, given)


if __name__ == "__main__":
    main()
