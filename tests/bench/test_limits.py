"""The standard workloads, and their limits against rooflines that were computed apart from plait."""

import pytest

from plait.bench.limits import Hardware, rate_limit
from plait.bench.run import reused_share
from plait.bench.workloads import WORKLOADS
from tests.support.cores import preset_of

H100 = Hardware("H100", bytes_per_second=3230e9, flops_per_second=700e12)


def test_the_workloads_have_their_published_sizes():
    decode, offline, prefill = (WORKLOADS[name](None) for name in ("decode", "offline", "prefill"))
    [one], [many], [long] = decode.turns, offline.turns, prefill.turns
    assert (len(many.texts), sum(map(len, many.texts)), offline.tokens) == (256, 142_827, 133_966)
    assert (len(many.texts[0]), many.outputs[0], offline.temperature) == (964, 845, 0.6)
    assert (list(map(len, one.texts)), decode.tokens, decode.temperature) == ([128], 256, 0)
    assert (list(map(len, long.texts)), long.outputs, prefill.tokens) == ([4096] * 8, [1] * 8, 32_768)


def test_the_agent_workload_has_conversations_after_one_system_prompt():
    first, *later = WORKLOADS["agent"](None).turns
    assert len(later) == 7 and {len(turn.texts) for turn in (first, *later)} == {16}
    assert len({tuple(text[:1500]) for text in first.texts}) == 1 and len({text[1500] for text in first.texts}) > 1
    new = [len(text) - 1500 for text in first.texts] + [len(text) for turn in later for text in turn.texts]
    assert 200 <= min(new) < 220 and 580 < max(new) <= 600


def test_only_what_an_earlier_prompt_had_counts_as_reused():
    served = [([1, 2, 3, 4], 0), ([9], 0), ([1, 2, 7], 1), ([1, 2, 3, 4, 5, 6], 5), ([1, 2, 3], 0)]
    assert reused_share(served) == (1 + 4 + 0) / (2 + 4 + 3)


def test_each_repeat_has_new_prompts_inside_the_vocabulary():
    first, second = (WORKLOADS["decode"](None).fresh_turns(repeat, 300)[0].texts[0] for repeat in (0, 1))
    assert first[0] != second[0] and max(first + second) < 300


@pytest.mark.parametrize(
    ("preset", "rooflines"),
    [
        ("qwen3-0.6b", {"decode": 2645, "offline": 27_500, "prefill": 518_000}),
        ("llama-3.2-1b", {"decode": 1302, "offline": 55_000, "prefill": 316_000}),
        ("Llama-3.1-8B", {"decode": 215, "offline": 10_580, "prefill": 46_600}),
        ("jet-nemotron-2b", {"decode": 810}),
        ("gemma-4-e2b", {"decode": 708}),
    ],
)
def test_limits_on_an_h100(preset, rooflines):
    spec = preset_of(preset).target.spec
    limits = {name: rate_limit(spec, WORKLOADS[name](None), H100) for name in rooflines}
    assert limits == pytest.approx(rooflines, rel=0.02)
