"""Attention over a cache of bytes: the tuned ops against the reference, and that against the rounded numbers."""

from dataclasses import replace

import pytest
import torch

from plait.ops.reference import REFERENCE
from tests.ops.test_latent import CHUNKS, ODD, REAL, LatentStep
from tests.support.kernels import DEVICE, DTYPES, WIDE_UNLESS_GPU, assert_near, tuned
from tests.support.steps import HEADS, Step

FP8 = torch.float8_e4m3fn


def in_fp8(step):
    """Each head has its own scales, of which some are so small that numbers are cut off. NaN stays NaN."""
    heads = step.planes.shape[2]
    scales = torch.linspace(0.005, 0.9, 2 * heads, device=DEVICE).view(2, heads)
    step.planes = (step.planes.float() / scales[:, :, None, None]).clamp(-448, 448).to(FP8).view(torch.uint8)
    step.attend = replace(step.attend, scales=scales)
    if isinstance(step, LatentStep):
        step.layer = replace(step.layer, attend=step.attend)
    return step


def check(step):
    """A number on the edge between two codes may take either, and in 16 bits many are that near."""
    stored = step.planes.clone()
    expected, actual = step.run(REFERENCE, stored)[1], step.run(tuned(), step.planes)[1]
    steps = (step.planes[1:].int() - stored[1:].int()).abs()
    if actual.dtype == torch.float32:
        assert (steps > 0).sum() <= 2 + steps.numel() // 100_000
    assert (steps > 0).float().mean() < 0.1
    assert_near(actual.bfloat16() if steps.any() else actual, expected, slack=4)
    return actual


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "window"), [("one decode", None), ("mixed", 40), ("only trees", None)])
def test_attention_and_a_layer_that_only_reads(name, window, dtype):
    step = in_fp8(Step(name, (4, 2, 24), dtype, window, normed=True).vary(12, 12, cap=3.0, v_norm=True))
    written = check(step)
    if name != "mixed":
        assert_near(step.run(tuned(), step.planes, stores=False)[1], written)
        assert_near(step.run(REFERENCE, step.planes, stores=False)[1], written)


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("name", ["only trees", CHUNKS])
def test_latents_absorbed_and_expanded(name, dtype):
    check(in_fp8(LatentStep(name, 2, ODD, dtype)))


@pytest.mark.only("reference")
def test_the_reference_attends_to_the_rounded_numbers():
    plain, step = (Step("mixed", HEADS["odd"], torch.float32) for _ in range(2))
    exact, actual = plain.run(REFERENCE, plain.planes)[1], in_fp8(step).run(REFERENCE, step.planes)[1]
    scales = step.attend.scales[:, :, None, None]
    rounded = (plain.planes / scales).clamp(-448, 448).to(FP8).float() * scales
    assert_near(actual, plain.run(REFERENCE, rounded, stores=False)[1])
    assert 0.01 < (actual - exact).norm() / exact.norm() < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "window"), [((32, 8, 128), None), ((8, 1, 256), 512), ((8, 1, 512), None), (16, None)]
)
def test_real_sizes(heads, window):
    decodes = [(length, 1) for length in range(5, 3000, 23)]
    for step in (
        (decodes, [], 7),
        ([(5000, 1)], [], 0),
        (decodes[::9], [(0, 1500), (1024, 700)], 0),
        ([(2000, 5)], [], 3),
    ):
        latent = isinstance(heads, int)
        check(
            in_fp8(
                LatentStep(step, heads, REAL, torch.bfloat16) if latent else Step(step, heads, torch.bfloat16, window)
            )
        )
