"""The convolution and the delta rule of both back ends, against the recurrences written out token by token."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.functional import silu, softplus

from plait.ops.reference import REFERENCE
from plait.ops.types import Delta, Layout, Shape, States
from tests.support.jet import delta_rule
from tests.support.kernels import DEVICE, DTYPES, assert_finite, assert_near, ints, randn, token_table, tuned

STEPS = {  # decode rows, the lengths of prompt chunks, padding
    "decodes": (3, [], 2),
    "mixed": (2, [1, 2, 3, 70, 16], 3),
    "many prompts": (0, [2] * 18, 0),
}


class Step:
    """Each sequence has a state on a page of its own. Everything else in the arena is NaN."""

    def __init__(self, name, state_shape, dtype, page_gap=0):
        torch.manual_seed(0)
        decodes, chunks, padding = STEPS[name] if isinstance(name, str) else name
        counts = [1] * decodes + chunks
        offsets, rows = list(accumulate(counts, initial=0)), list(range(len(counts), 0, -1))
        self.spans, self.tokens = [slice(*ends) for ends in pairwise(offsets)], offsets[-1] + padding
        tables = token_table(len(counts), 64 + max(counts))
        tables.table.lengths[1:] = 33
        self.table, self.pages, size = tables.table, list(range(2, 2 + len(counts))), math.prod(state_shape)
        tables.pages[0][rows, 0] = ints(self.pages)
        self.arena = torch.full((len(counts) + 2, size + 64 + page_gap), math.nan, dtype=dtype, device=DEVICE)
        self.states = States(self.arena[:, :size].view(-1, *state_shape), tables.pages[0])
        self.initial = randn(len(counts), *state_shape, dtype=dtype)
        self.layout = Layout(
            ints([len(counts), decodes, decodes]), ints(rows), ints([0] * decodes + [32] * len(chunks)), ints(offsets)
        )
        self.shape = Shape(self.tokens, decodes + padding, bool(chunks))

    def check(self, run, expected, final, as_precise_as):
        for ops in (tuned(), REFERENCE):
            self.states.buffer[self.pages] = self.initial
            out = run(ops, ops.prepare(self.layout, self.table, self.shape))
            assert_finite(ops, out, len(expected))
            assert out.dtype == as_precise_as
            assert_near(out[: len(expected)], expected, slack=2)  # the chunked form rounds several times over
            assert_near(self.states.buffer[self.pages].flatten(1).to(as_precise_as), final.flatten(1))
            size = self.initial[0].numel()
            assert self.arena[:2, :size].isnan().all() and self.arena[:, size : size + 64].isnan().all()


def check_convolution(name, dtype, taps, channels, dynamic, page_gap=0):
    step = Step(name, (taps - 1, channels), dtype, page_gap)
    x = randn(step.tokens, channels + 24, dtype=dtype)[:, 8:-16]
    weights = randn(step.tokens if dynamic else 1, taps, channels, dtype=dtype)
    expected, final = [], []
    for span, tail in zip(step.spans, step.initial, strict=True):
        inputs = torch.cat([tail, x[span]]).double()
        for index, own in enumerate(weights.expand(step.tokens, -1, -1)[span]):
            expected.append(silu((inputs[index : index + taps] * own).sum(0)))
        final.append(inputs[1 - taps :])
    step.check(
        lambda ops, batch: ops.convolve(x, weights, batch, step.states),
        torch.stack(expected),
        torch.stack(final),
        dtype,
    )


def check_delta(name, dtype, key_heads, heads, key_dim, value_dim, change=None, page_gap=0):
    step = Step(name, (heads, value_dim, key_dim), torch.float32, page_gap)
    widths = [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]
    inputs, rule = randn(step.tokens, sum(widths), dtype=dtype), Delta(randn(heads) - 3, randn(heads))
    if change:
        change(*inputs.split(widths, dim=1))
    q, k, v, a, b = inputs.double().split(widths, dim=1)
    q, k = (x.unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, dim=1) for x in (q, k))
    plain = (q, k, v.unflatten(1, (heads, -1)), (-rule.log_rate.exp() * softplus(a + rule.bias)).exp(), b.sigmoid())
    final = step.initial.double()
    reads = [delta_rule(*(x[span] for x in plain), state) for span, state in zip(step.spans, final, strict=True)]
    step.check(
        lambda ops, batch: ops.delta(*inputs.clone().split(widths, dim=1), batch, step.states, rule),
        torch.cat(reads).flatten(1),
        final,
        dtype,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["decodes", "mixed"])
@pytest.mark.parametrize(("taps", "channels", "dynamic"), [(4, 600, True), (4, 45, False), (2, 45, True)])
def test_convolution(dtype, name, taps, channels, dynamic):
    check_convolution(name, dtype, taps, channels, dynamic)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["decodes", "mixed"])
@pytest.mark.parametrize("shape", [(2, 2, 24, 70), (1, 2, 8, 16)])
def test_delta_rule(dtype, name, shape):
    check_delta(name, dtype, *shape)


def test_more_prompts_than_the_grids_have_programs():
    check_delta("many prompts", torch.float32, 1, 1, 16, 16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_repeated_key_that_is_never_forgotten(dtype):
    """A series for the chunk's inverse would have terms of 1e18 here."""

    def repeat(q, k, v, a, b):
        k[1:], a[:], b[:] = k[0].clone(), -30, 2

    check_delta((0, [100], 0), dtype, 1, 2, 24, 32, repeat)


@pytest.mark.parametrize("dtype", DTYPES)
def test_decays_whose_product_underflows(dtype):
    def forget(q, k, v, a, b):
        a[::3] = 60

    check_delta((1, [100], 0), dtype, 4, 4, 24, 32, forget)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_in_one_sequence_reaches_no_other():
    step, rule = Step((1, [5, 9, 4], 0), (1, 16, 16), torch.float32), Delta(randn(1), randn(1))
    inputs = randn(step.tokens, 50)
    inputs[step.spans[2]] = math.inf
    for ops in (tuned(), REFERENCE):
        step.states.buffer[step.pages] = step.initial
        batch = ops.prepare(step.layout, step.table, step.shape)
        out = ops.delta(*inputs.clone().split([16, 16, 16, 1, 1], dim=1), batch, step.states, rule)
        finite = [
            out[span].isfinite().all() & step.states.buffer[page].isfinite().all()
            for span, page in zip(step.spans, step.pages, strict=True)
        ]
        assert finite == [True, True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(12, 12, 96, 256), (16, 32, 128, 128)])
def test_real_sizes(dtype, shape):
    for step in ((1, [], 0), (70, [], 10), (5, [700, 333, 1], 9)):
        check_delta(step, dtype, *shape)
        check_convolution(step, dtype, 4, shape[1] * shape[3], shape[0] == shape[1])


@pytest.mark.gpu
def test_states_past_four_billion_elements():
    for step in ((3, [], 0), (1, [70, 2], 0)):
        check_convolution(step, torch.bfloat16, 4, 64, True, page_gap=1 << 30)
        check_delta(step, torch.bfloat16, 2, 2, 16, 32, page_gap=1 << 30)
    torch.cuda.empty_cache()
