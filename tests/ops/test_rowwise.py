"""Both back ends against the formulas, on rows that are slices of wider ones."""

import math

import pytest
import torch

from plait.ops.reference import REFERENCE
from plait.ops.types import Norm
from tests.support.kernels import DTYPES, assert_near, randn, tuned

FORMULAS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "exact_gelu": lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    "relu": lambda x: x.clamp(min=0),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [7, 576, 5000])
def test_norm(dtype, width):
    x, scale = randn(3, width, dtype=dtype, scale=300), randn(width, dtype=dtype)  # squares overflow float16
    expected = x.double() / (x.double().square().mean(1, keepdim=True) + 1e-6).sqrt() * scale
    for ops in (tuned(), REFERENCE):
        assert_near(ops.norm(x, Norm(scale, 1e-6)), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("parts", "width"), [(1, 70), (5, 20), (3, 256)])
def test_a_norm_of_each_part_with_a_gate_a_residual_and_a_scale(dtype, parts, width):
    x, gate, residual = randn(11, 3 * parts * width, dtype=dtype).chunk(3, dim=1)
    weight, scale = randn(width), randn(1)
    wide = x.double().view(11, parts, width)
    normed = (wide / (wide.square().mean(2, keepdim=True) + 0.1).sqrt() * weight).flatten(1)
    for ops in (tuned(), REFERENCE):
        actual = ops.norm(x, Norm(weight, 0.1), gate=gate, residual=residual, scale=scale)
        assert actual.dtype == dtype
        assert_near(actual, (normed * FORMULAS["silu"](gate.double()) + residual) * scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", FORMULAS)
def test_activations(dtype, activation):
    heads, up = randn(3, 14, 160, dtype=dtype, scale=3)[:, 1::2], randn(3, 1500, dtype=dtype)[:, 7:1127]
    for ops in (tuned(), REFERENCE):
        assert_near(ops.activate(up, activation), FORMULAS[activation](up.double()))
        assert_near(ops.activate(heads, activation, up), FORMULAS[activation](heads.double()).flatten(1) * up)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_soft_cap(dtype):
    x = randn(3, 1300, dtype=dtype, scale=40)
    x[:, :2] = torch.tensor([6e4, -6e4])
    for ops in (tuned(), REFERENCE):
        assert_near(ops.cap(x.clone(), 30.0), 30 * (x.double() / 30).tanh())


@pytest.mark.only("cpu")
@pytest.mark.parametrize("scale", [-1.0, 0.5, 1.5, 1.0004883, 1e-3, 3e4])
def test_every_float16_is_widened_and_rounded_as_torch_does(scale):
    table = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)[None]
    own, expected = tuned().gather(table, torch.zeros(1, dtype=torch.int32), scale), (table.float() * scale).half()
    torch.testing.assert_close(own, expected, atol=0, rtol=0, equal_nan=True)
