"""Products with every kind of quantized matrix, against its numbers written out."""

from dataclasses import replace

import pytest
import torch

from plait.config.formats import Format
from plait.config.routing import Routing
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import dequantize, quantize
from plait.ops.types import Clamp, Norm
from tests.ops.test_experts import ROUTINGS, mixture_of
from tests.support import kernels
from tests.support.codes import random_codes
from tests.support.kernels import DEVICE, DTYPES, GPU, WIDE_UNLESS_GPU, ints, randn, tuned

FORMS = [("int4", 128, True), ("int4", 32, False), ("int8", 0, False), ("int8", 96, True)]
FORMS += [("fp8", 0, False), ("fp8", 128, False), ("fp4", 16, False), ("fp4", 32, False)]
each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def assert_close(actual, expected, code, rows=1, slack=1):
    """x86 rounds the inputs of integer weights to 8 bits, and a GPU many rows of FP8 weights' inputs to FP8."""
    bound = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[actual.dtype]
    if kernels.BACK_END != "cuda" and "int" in code:
        bound += 0.04
    elif kernels.BACK_END == "cuda" and code == "fp8" and rows > 64 and actual.dtype != torch.float32:
        bound += 0.05
    error = (actual.double() - expected.double()).norm(dim=1) / expected.double().norm(dim=1)
    assert actual.shape == expected.shape and error.max() < bound * slack, error.max()


def both(shape, form, dtype, gated=False, ordered=False):
    """The tuned back end's matrix, the reference's, and their numbers."""
    matrix, numbers = random_codes(shape[:-1].numel(), shape[-1], *form, dtype)
    order = torch.rand(shape[:-2].numel(), shape[-1], device=DEVICE).argsort(1).int() if ordered else None
    numbers = numbers.view(shape)
    if ordered:
        numbers = numbers.gather(-1, order.argsort(1).view(*shape[:-2], 1, -1).expand(shape))
    return *(ops.pack(shape, [matrix[:5], matrix[5:]], gated, order) for ops in (tuned(), REFERENCE)), numbers


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@each_form
def test_one_row_several_rows_and_a_lookup(form, dtype):
    torch.manual_seed(0)
    own, reference, numbers = both(torch.Size((21, 203)), form, dtype)
    assert (dequantize(reference) - numbers).abs().max() < 1e-6
    for rows in (1, 7):
        x = randn(rows, 203, dtype=dtype)
        assert_close(tuned().linear(x, own), x.double() @ numbers.T, form[0])
    ids = ints([20, 0, 7])
    assert_close(tuned().gather(own, ids, 3.0), numbers[ids] * 3, "exact")


@pytest.mark.parametrize("inputs", [40, 72, 128])
def test_rows_so_short_that_all_threads_have_the_same_scales(inputs):
    for form in (FORMS[1], FORMS[0]):
        own, _, numbers = both(torch.Size((8, inputs)), form, torch.float32)
        x = randn(1, inputs)
        assert_close(tuned().linear(x, own), x.double() @ numbers.T, form[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("form", "ordered"), [(FORMS[0], True), (FORMS[4], False)], ids=str)
def test_with_a_norm_an_order_a_bias_a_gate_and_a_residual(form, ordered, rows, dtype):
    torch.manual_seed(0)
    own, _, numbers = both(torch.Size((2 * 19, 136)), form, dtype, gated=True, ordered=ordered)
    x, bias, residual, scale = (randn(*shape, dtype=dtype) for shape in ((rows, 136), (38,), (rows, 19), (136,)))
    actual, expected = (
        ops.linear(x, weight, bias, norm=Norm(scale.float(), 0.1), gate="silu", residual=residual.clone())
        for ops, weight in ((tuned(), own), (REFERENCE, numbers.to(dtype)))
    )
    assert_close(actual, expected, form[0])


@pytest.mark.only("cuda")
@pytest.mark.parametrize(("form", "ordered"), [(FORMS[0], True), (FORMS[6], False)], ids=str)
def test_steps_between_a_few_rows_and_so_many_that_the_matrix_is_widened(form, ordered, monkeypatch):
    torch.manual_seed(0)
    own, _, numbers = both(torch.Size((24, 512)), form, torch.float16, ordered=ordered)
    x, norm = randn(70, 512, dtype=torch.float16), Norm(1 + randn(512, scale=0.2), 0.1)
    expected = REFERENCE.linear(x.float(), numbers.float(), norm=norm)
    assert_close(tuned().linear(x, own, norm=norm), expected, form[0])
    monkeypatch.setattr("plait.ops.cuda.linear.WIDENED_FROM", 70)
    monkeypatch.setattr("plait.ops.cuda.linear.packed_product", None)
    assert_close(tuned().linear(x, own, norm=norm), expected, form[0])


@pytest.mark.only("cuda")
@pytest.mark.parametrize("gate", [None, "silu"])
def test_hoppers_copy_engine_takes_fp8_with_a_bias_a_gate_or_a_residual(gate, monkeypatch):
    torch.manual_seed(0)
    own, _, numbers = both(torch.Size((80, 200)), FORMS[4], torch.float16, gated=bool(gate))
    from plait.ops.cuda import card, packed

    if GPU and card.card(DEVICE).generation != 9:
        pytest.skip("only Hopper takes this kernel")
    if not GPU:
        monkeypatch.setattr(packed, "card", lambda device: card.Card(4, 227 << 10, 9, True))
        monkeypatch.setattr(card.Card, "launch", {"PDL": False})
    monkeypatch.setattr(packed, "packed_rows", None)
    x, bias, onto = (randn(*shape, dtype=torch.float16) for shape in ((70, 200), (80,), (70, 80)))
    seen, onto = dequantize(quantize(x, Format("fp8"))), None if gate else onto
    expected = REFERENCE.linear(seen, numbers.float(), bias, gate=gate, residual=onto)
    assert_close(tuned().linear(x, own, bias, gate=gate, residual=onto), expected, "exact", slack=3)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("fp8", [True, False])
def test_many_rows_are_rounded_to_fp8_where_the_card_multiplies_that(group, fp8, monkeypatch):
    torch.manual_seed(0)
    own, _, numbers = both(torch.Size((40, 200)), ("fp8", group, False), torch.float16)
    from plait.ops.cuda import packed

    gpu = packed.card(DEVICE)
    monkeypatch.setattr(packed, "card", lambda device: replace(gpu, fp8=fp8 and gpu.fp8))
    x = randn(70, 200, dtype=torch.float16) * torch.logspace(-2, 2, 70, device=DEVICE)[:, None].half()
    seen = dequantize(quantize(x, Format("fp8"))) if fp8 and gpu.fp8 else x
    assert_close(tuned().linear(x, own), seen.double() @ numbers.T, "exact", slack=3)


def check_experts(routing, hidden, form, tokens, dtype, ordered=False, **more):
    mixture = replace(mixture_of(routing, hidden, dtype, **more), norm=Norm(1 + randn(hidden, scale=0.1), 1e-6))
    up, down = (
        both(mixture.gate_up.shape, form, dtype, True, ordered),
        both(mixture.down.shape, form, dtype, False, ordered),
    )
    x, rows = randn(tokens, hidden, dtype=dtype), ints([1] * tokens)
    actual, expected = (
        ops.experts(x, rows, replace(mixture, gate_up=up[index], down=down[index]), None)
        for index, ops in enumerate((tuned(), REFERENCE))
    )
    if dtype == torch.float32:
        assert_close(
            expected,
            REFERENCE.experts(x, rows, replace(mixture, gate_up=up[2].float(), down=down[2].float()), None),
            "exact",
        )
    elif tokens > 8:  # a near tie may fall either way
        usual = (actual - expected).float().norm(dim=1).argsort()[: tokens * 15 // 16]
        actual, expected = actual[usual], expected[usual]
    assert_close(actual, expected, form[0], tokens * routing.chosen // routing.choices, slack=2)


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_each_with_its_own_order_and_with_identities(tokens, dtype):
    check_experts(ROUTINGS["identities"], 40, FORMS[1], tokens, dtype, ordered=True)


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_with_biases_and_clamped_gates(tokens, dtype):
    check_experts(Routing(3, 20, 2), 40, FORMS[7], tokens, dtype, gate=Clamp(0.7, 1.702), biased=True)


@pytest.mark.gpu
@each_form
def test_real_sizes(form):
    torch.manual_seed(0)
    for shape, gate in (((2 * 5632, 2880), "silu"), ((2048, 7168), None)):
        own, _, numbers = both(torch.Size(shape), form, torch.bfloat16, gated=bool(gate))
        for rows in (1, 5, 30, 50, 200, 2100):
            x = randn(rows, shape[1], dtype=torch.bfloat16)
            onto = randn(rows, shape[0] >> bool(gate), dtype=torch.bfloat16, scale=0.1)
            expected = REFERENCE.linear(x.float(), numbers.float(), gate=gate, residual=onto.float())
            assert_close(tuned().linear(x, own, gate=gate, residual=onto), expected, form[0], rows)
    for tokens in (1, 40, 1500):
        check_experts(Routing(16, 768, 2), 1024, form, tokens, torch.bfloat16)


@pytest.mark.only("reference")
@pytest.mark.parametrize(
    ("form", "expected"), [(Format("fp8"), 0.028), (Format("fp8", 128), 0.028), (Format("fp4", 16), 0.105)]
)
def test_rounding_to_small_floats_errs_as_little_as_their_steps_allow(form, expected):
    torch.manual_seed(0)
    rows = torch.randn(64, 1001) * torch.logspace(-9, 3, 64)[:, None]
    rows[0] = 0
    back = dequantize(quantize(rows, form))
    errors = ((back - rows).norm(dim=1) / rows.norm(dim=1))[1:]
    assert not back[0].any() and 0.8 * expected < errors.mean() < expected and errors.max() < 1.2 * expected
