"""The agent workload on real models' memory plans, sized as for an H100. Only the scheduler and the cache run."""

from types import SimpleNamespace

import pytest

from plait.bench.run import converse, reused_share
from plait.bench.workloads import WORKLOADS
from plait.cache.manager import CacheManager
from plait.checkpoint.loader import survey_model
from plait.config.sizing import choose_limits
from plait.protocol.params import SamplingParams
from plait.protocol.request import Request
from plait.protocol.step import StepResult
from plait.scheduler.scheduler import Scheduler
from tests.support.cores import preset_of


def reuse(preset, **options):
    blueprint = preset_of(preset, **options)
    spec = blueprint.target.spec
    memory, weights = blueprint.memory, survey_model(spec)[0].bytes
    limits = choose_limits(blueprint, gpu=True, free=78 << 30, weights=weights)
    scheduler = Scheduler(CacheManager(memory, limits.slabs), limits)

    def generate(input_ids, sampling_params):
        for key, (prompt, params) in enumerate(zip(input_ids, sampling_params, strict=True)):
            scheduler.add(Request(key=key, prompt=prompt, params=SamplingParams(), max_tokens=params["max_new_tokens"]))
        outputs = {}
        while scheduler.busy:
            result = StepResult([[7]] * len(scheduler.schedule().samples))
            outputs |= {output.key: output for output in scheduler.record(result, 0)}
        return [
            {"output_ids": output.tokens, "meta_info": {"cached_tokens": output.cached_tokens}}
            for _, output in sorted(outputs.items())
        ]

    return reused_share(converse(SimpleNamespace(generate=generate), WORKLOADS["agent"](None).turns, 0))


@pytest.mark.parametrize("tokens", [None, 100_000])
@pytest.mark.parametrize("preset", ["jet-nemotron-4b", "qwen3.5-9b", "gemma-2-2b", "gemma-3-1b", "gemma-4-12b"])
def test_nine_tenths_of_the_reusable_tokens_are_reused(preset, tokens):
    assert reuse(preset, max_total_tokens=tokens) >= 0.9


def test_conversations_that_do_not_all_fit_do_not_all_miss():
    assert reuse("gemma-4-31b") >= 0.65
