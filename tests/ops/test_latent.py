"""Both tuned forms against the reference. The families' tests hold the reference to transformers."""

from dataclasses import replace

import pytest
import torch

from plait.config.latent import LatentShape
from plait.ops.reference import REFERENCE
from plait.ops.types import Latent, Norm, PagedKV
from tests.support.kernels import DTYPES, WIDE_UNLESS_GPU, assert_finite, assert_near, randn
from tests.support.steps import Step

ODD, REAL = LatentShape(40, 24, 12, 20), LatentShape(512, 128, 64, 128)
CHUNKS = ([(70, 1), (3, 1)], [(0, 1), (0, 37), (48, 70), (32, 1)], 3)


class LatentStep(Step):
    def __init__(self, name, heads, shape, dtype, adjacent=True, page_gap=0, **changes):
        super().__init__(name, (1, 1, shape.rank + shape.rotary_dim), dtype, page_gap=page_gap)
        self.shape = replace(self.shape, **changes)
        dim, pairs = shape.plain_dim + shape.rotary_dim, shape.rotary_dim // 2
        both = randn(self.shape.tokens, heads * dim + self.planes.shape[-1], dtype=dtype)
        self.q, self.kv = both[:, : heads * dim].unflatten(1, (heads, dim)), both[:, heads * dim :]
        up = randn(heads, shape.plain_dim + shape.value_dim, shape.rank, dtype=dtype, scale=shape.rank**-0.5)
        norm = Norm(1 + randn(shape.rank, scale=0.2), 1e-6)
        self.layer = Latent(shape, self.vary(pairs, pairs, scale=dim**-0.5).attend, adjacent, norm, up)

    def run(self, ops, planes):
        batch = ops.prepare(self.layout, self.table, self.shape)
        out = ops.latent(self.q, self.kv, batch, PagedKV(planes[:, 0], planes[:, 0], self.pages), self.layer)
        assert_finite(ops, out, self.live)
        return batch, out[: self.live]


@pytest.fixture
def expansions(monkeypatch):
    pytest.importorskip("triton")
    from plait.ops.cuda import latent

    calls, expand = [], latent._attend_expanded
    monkeypatch.setattr(latent, "_attend_expanded", lambda *args: calls.append(expand(*args)))
    return calls


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize(("name", "adjacent"), [("one decode", True), ("decodes", False), ("trees", True)])
def test_decodes_drafts_and_short_chunks_are_absorbed(dtype, name, adjacent, expansions):
    LatentStep(name, 3, ODD, dtype, adjacent).check_tuned()
    assert not expansions


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("span", [4096, 50])
def test_prompts_are_expanded_also_after_cached_tokens_and_in_several_passes(
    dtype, span, expansions, monkeypatch, back_end
):
    monkeypatch.setattr("plait.ops.cuda.latent.EXPANDED_KEYS", span)
    LatentStep(CHUNKS, 2, ODD, dtype, keys=250).check_tuned()  # a graph knows only a bound on the keys
    assert bool(expansions) == (back_end == "cuda")


@pytest.mark.only("reference")
def test_the_references_two_forms_agree(monkeypatch):
    step, results = LatentStep(CHUNKS, 11, ODD, torch.float32), []
    for absorbed in (True, False):
        monkeypatch.setattr(LatentShape, "absorbing_is_cheaper", lambda self, readers, absorbed=absorbed: absorbed)
        results.append(step.run(REFERENCE, step.planes)[1])
    assert_near(*results)
    assert not torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dtype"), [(16, torch.float16), (32, torch.bfloat16), (32, torch.float32), (128, torch.bfloat16)]
)
def test_real_sizes(heads, dtype):
    decodes = [(length, 1) for length in range(5, 3000, 41)]
    for step in ((decodes, [], 7), ([(5000, 1)], [], 0), ([(2000, 9), (77, 5)], [(900, 20)], 3)):
        LatentStep(step, heads, REAL, dtype).check_tuned()
    LatentStep((decodes[::9], [(0, 1500), (20000, 300)], 0), heads, REAL, dtype).check_tuned()


@pytest.mark.gpu
def test_pages_past_four_billion_elements():
    step = LatentStep(CHUNKS, 2, ODD, torch.bfloat16, page_gap=1 << 28)
    assert len(step.planes) * step.planes.stride(0) > 1 << 32
    step.check_tuned()
