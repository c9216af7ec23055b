"""Rehearses each engine that the argument's JSON describes, serves random requests, and prints what was compiled."""

import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import triton.compiler

from plait.cache.manager import CacheManager
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.ops.cuda import CUDA
from plait.ops.types import Masks
from plait.protocol.params import SamplingParams
from plait.protocol.request import LogprobOptions, Request
from plait.protocol.step import StepResult
from plait.runner import runner as runner_module
from plait.runner.load import load_runner
from plait.runner.rehearsal import rehearse
from plait.scheduler.scheduler import Scheduler
from plait.state.dry_run import dry_run, is_dry
from tests.support.no_gpu import pretend

FEATURES = [{}, {}, {}, {"top_p": 0.5}, {"frequency_penalty": 1}, {"logit_bias": {3: 1}, "top_k": 4}]
COMPILED, LAUNCHED_DRY, KERNELS, LOADERS = [], [], set(), set()


def stub_kernels():
    def compile_nothing(source, **options):
        KERNELS.add(source.fn)
        names = source.fn.arg_names
        COMPILED.append(f"{source.name} { ({names[path[0]]: value for path, value in source.constants.items()}) }")
        return SimpleNamespace(
            run=lambda *args: is_dry() and LAUNCHED_DRY.append(source.name),
            _init_handles=lambda: LOADERS.add(threading.current_thread()),
            launch_metadata=lambda *args: None,
            **dict.fromkeys(("function", "packed_metadata", "src", "metadata")),
        )

    triton.compiler.compile = compile_nothing
    with dry_run():  # which must not index with what it never wrote
        for _ in range(20):  # freed ones are soon handed out again
            assert not torch.ones(1).new_empty(99).any() and not torch.empty_like(torch.ones(99)).any()
            torch.ones(99)
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # zeros stand for what a kernel writes
    torch.nn.functional.linear = lambda x, weight, bias=None: x.new_zeros(len(x), len(weight))
    torch.Tensor.addmm_ = lambda residual, *factors: residual


def graphed_runner(blueprint):
    runner_module._REPLAYERS["cpu", "cuda"] = runner_module.Graphs
    runner = load_runner(blueprint, CUDA)
    runner.runs_ahead = True
    return runner


def random_request(key, draw, limits, spec, longest):
    length = min(int(longest ** draw.random()), limits.request_tokens - 20)
    prompt = [draw.randrange(256) for _ in range(length)]
    if spec.task != "generate":
        return Request(key=key, prompt=prompt, params=SamplingParams(), max_tokens=0, pooled=True, whole=True)
    return Request(
        key=key,
        prompt=prompt,
        params=SamplingParams(**draw.choice(FEATURES)),
        max_tokens=draw.randint(1, 16),
        logprobs=LogprobOptions(top=2, prompt_start=0) if draw.random() < 0.03 else None,
        embeds=bytes(4 * length * spec.hidden_size) if draw.random() < 0.03 else None,
    )


@torch.inference_mode()
def serve(runner, spec, steps, draw):
    limits, table, key = runner.limits, runner.tables.table, 0
    scheduler = Scheduler(CacheManager(runner.arena.plan, limits.slabs), limits)
    masks = Masks(torch.zeros(1, spec.vocab_size, dtype=torch.int32), torch.zeros(9999, dtype=torch.int32))
    for _ in range(steps):
        if not scheduler.busy or draw.random() < 0.2:
            count, longest = int(limits.rows ** draw.random()), draw.choice((8, 100, limits.step_tokens))
            for _ in range(count if longest <= 100 else min(count, 12)):
                scheduler.add(random_request(key := key + 1, draw, limits, spec, longest))
        plan = scheduler.schedule()
        plan.guided = bool(plan.samples) and draw.random() < 0.3
        table.followed[1:] = table.lengths[1:] - 1
        runner.forward(plan)
        runner.sample(masks if plan.guided else None)
        most = [min(plan.counts[index], 1 + plan.depth) if index < plan.decodes else 1 for index in plan.samples]
        tokens = [[1] * draw.randint(1, count) for count in most]
        proposed = [plan.depth] * len(tokens) if plan.depth else []
        scheduler.record(StepResult(tokens, dict.fromkeys(plan.rows, ()), {}, proposed, [b""] * len(plan.pools)), 1.0)


def check(options, steps):
    limits = {"max_running_requests": 160, "chunked_prefill_size": 2560, "max_total_tokens": 16384}
    blueprint = draw_up(EngineConfig.parse({"load_format": "dummy", "dtype": "bfloat16", **limits, **options}))
    COMPILED.clear()
    for kernel in KERNELS:  # or one engine would find what another has compiled
        kernel.device_caches[0][0].clear()
    runner = graphed_runner(blueprint)
    rehearse(runner, blueprint.target.spec)
    ahead = len(COMPILED)
    serve(runner, blueprint.target.spec, steps, random.Random(0))
    return {"ahead": ahead, "late": COMPILED[ahead:], "launched": LAUNCHED_DRY}


def check_another_engines_thread():
    launched = []
    with dry_run(), ThreadPoolExecutor() as other:
        CUDA.cap(torch.zeros(1, 7), 1.0)
        other.submit(CUDA.cap, torch.zeros(1, 9), 1.0).result()
        [kernel] = [kernel for kernel in KERNELS if kernel.__name__ == "_cap"]
        for compiled in kernel.device_caches[0][0].values():
            compiled.run = lambda *args: launched.append(is_dry())
        CUDA.cap(torch.zeros(1, 9), 1.0)
        other.submit(CUDA.cap, torch.zeros(1, 9), 1.0).result()
    assert launched == [False]


if __name__ == "__main__":
    pretend()
    stub_kernels()
    check_another_engines_thread()
    for options in json.loads(sys.argv[1]):
        print(json.dumps(check(options, int(sys.argv[2]))), flush=True)
    assert {threading.main_thread()} == LOADERS, "launchers that load at once can be mixed up"
    assert not {"torch._dynamo", "transformers"} & sys.modules.keys(), "these take seconds to import"
