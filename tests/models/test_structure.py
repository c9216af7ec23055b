"""What graphs and tapes rely on."""

from dataclasses import fields, replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from plait.checkpoint.contents import Contents
from plait.checkpoint.files import list_tensors
from plait.checkpoint.layouts import usual_layout
from plait.checkpoint.sources import FileWeights
from plait.config.memory import plan_memory
from plait.config.source import find_model
from plait.layers.kit import Kit
from plait.models import build_model
from plait.ops.reference import REFERENCE
from plait.protocol.limits import Limits
from plait.protocol.params import SamplingParams
from plait.protocol.request import Request
from plait.protocol.step import Join, PageWrite, StepPlan
from plait.runner.runner import Runner
from plait.state.ranks import ALONE
from tests.support.checkpoints import HYBRIDS, MIXTURES, random_ids
from tests.support.cores import spec_of

PROMPT = random_ids(20)


def prompt_step(checkpoint, ops):
    spec = spec_of(checkpoint.folder, dtype="float32")
    stored = list_tensors(find_model(str(checkpoint.folder)))
    weights = FileWeights(Contents(usual_layout(stored, spec.kin.renames)))
    kit = Kit(spec, plan_memory(spec.layers, spec.dtype), weights, ops, ALONE, torch.device("cpu"))
    runner = Runner(build_model(kit), kit, Limits(slabs=8, rows=1, step_tokens=32, request_tokens=32))
    pages = [
        PageWrite(
            group, 1, 0, [slab * kit.memory.groups[group].pages_per_slab for slab in (1 + 2 * group, 2 + 2 * group)]
        )
        for group in range(len(kit.memory.groups))
    ]
    join = Join(1, Request(key=0, prompt=PROMPT, params=SamplingParams(), max_tokens=1), PROMPT)
    return runner, StepPlan(rows=[1], counts=[len(PROMPT)], starts=[0], samples=[0], joins=[join], pages=pages)


class Arithmetic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["llama-biased", "mistral", "qwen2", "qwen3", *HYBRIDS, *MIXTURES])
def test_models_do_arithmetic_only_through_ops(tiny, name):
    calls = []

    def unwatched(op):
        def run(*args, **kwargs):
            calls.append(op)
            with _disable_current_modes():
                return op(*args, **kwargs)

        return run

    ops = replace(REFERENCE, **{f.name: unwatched(getattr(REFERENCE, f.name)) for f in fields(REFERENCE)[2:]})
    runner, plan = prompt_step(tiny(name), ops)
    runner.tables.update(plan)
    with Arithmetic() as arithmetic:
        runner.model.logits(
            runner.hidden_states(StepPlan(rows=plan.rows, counts=plan.counts, starts=[0], samples=[0]))[1]
        )
    assert arithmetic.seen == [torch.ops.aten.copy_.default]  # the runner's, of the step's layout
    mixers = (REFERENCE.attention, REFERENCE.latent, REFERENCE.delta)
    assert sum(map(calls.count, mixers)) == sum(map(len, runner.arena.plan.places))
    assert (REFERENCE.experts in calls) == (name in MIXTURES)
