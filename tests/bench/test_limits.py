"""The standard workloads, and their limits against rooflines that were computed apart from plait."""

from pathlib import Path

import pytest

from plait.bench.limits import Hardware, rate_limit
from plait.bench.run import preset_folder
from plait.bench.workloads import WORKLOADS
from tests.support.cores import spec_of

H100 = Hardware("H100", bytes_per_second=3230e9, flops_per_second=700e12)


def test_the_workloads_have_their_published_sizes():
    decode, offline, prefill = (WORKLOADS[name](None) for name in ("decode", "offline", "prefill"))
    assert (len(offline.prompts), sum(map(len, offline.prompts)), offline.tokens) == (256, 142_827, 133_966)
    assert (len(offline.prompts[0]), offline.outputs[0], offline.temperature) == (964, 845, 0.6)
    assert (list(map(len, decode.prompts)), decode.tokens, decode.temperature) == ([128], 256, 0)
    assert (list(map(len, prefill.prompts)), prefill.outputs, prefill.tokens) == ([4096] * 8, [1] * 8, 32_768)


def test_each_repeat_has_new_prompts_inside_the_vocabulary():
    first, second = (WORKLOADS["decode"](None).fresh_prompts(repeat, 300)[0] for repeat in (0, 1))
    assert first[0] != second[0] and max(first + second) < 300


@pytest.mark.parametrize(
    ("preset", "rooflines"),
    [
        ("qwen3-0.6b", {"decode": 2645, "offline": 27_500, "prefill": 518_000}),
        ("llama-3.2-1b", {"decode": 1302, "offline": 55_000, "prefill": 316_000}),
        ("Llama-3.1-8B", {"decode": 215, "offline": 10_580, "prefill": 46_600}),
    ],
)
def test_limits_on_an_h100(preset, rooflines):
    with preset_folder(preset) as folder:
        spec = spec_of(Path(folder))
    limits = {name: rate_limit(spec, WORKLOADS[name](None), H100) for name in rooflines}
    assert limits == pytest.approx(rooflines, rel=0.02)
