import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from plait.ops.reference import REFERENCE
from plait.ops.types import Norm
from tests.support.kernels import DEVICE, DTYPES, GPU, assert_near, packed, randn, tuned

FUSIONS = [set(), {"norm", "bias"}, {"norm", "gated"}, {"residual"}, {"norm", "bias", "gated", "gelu", "residual"}]


def check(ops, dtype, rows, inputs, outputs, fused):
    torch.manual_seed(rows)
    height = outputs * (2 if "gated" in fused else 1)
    x, weight = randn(rows, inputs, dtype=dtype), randn(height, inputs, dtype=dtype, scale=inputs**-0.5)
    bias, scale, residual = randn(height, dtype=dtype), randn(inputs, dtype=dtype), randn(rows, outputs, dtype=dtype)

    def run(ops, kind):
        return ops.linear(
            x.to(kind),
            packed(ops, weight.to(kind), "gated" in fused),
            bias.to(kind) if "bias" in fused else None,
            norm=Norm(scale.to(kind), 1e-5) if "norm" in fused else None,
            gate=("gelu" if "gelu" in fused else "silu") if "gated" in fused else None,
            residual=residual.to(kind, copy=True) if "residual" in fused else None,
        )

    actual = run(ops, dtype)
    assert actual.dtype == dtype
    assert_near(actual, run(REFERENCE, torch.float64))
    assert torch.equal(actual, run(ops, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2101, 37), (3, 2069, 53), (33, 72, 131), (70, 50, 1031)])
def test_products_of_odd_sizes(dtype, rows, inputs, outputs):
    for fused in FUSIONS:
        check(tuned(), dtype, rows, inputs, outputs, fused)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 16, 64, 200])
def test_products_of_real_sizes(dtype, rows):
    check(tuned(), dtype, rows, 4096, 14336, {"norm", "gated"})
    check(tuned(), dtype, rows, 3072, 1024, {"residual"})


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("fused", [{"norm", "gated"}, {"gated", "gelu", "residual"}])
@pytest.mark.parametrize(("rows", "share"), [(17 * 128 + 5, 34), (70, 30), (131, 30), (201, 126)])
@pytest.mark.only("cuda")
def test_many_rows_take_their_gate_inside_the_product_on_hopper(dtype, fused, rows, share, monkeypatch):
    """Each tile, by a processor's share of the outputs. No size is a whole number of tiles, or of bands of them."""
    ops = tuned()
    from plait.ops.cuda import card, linear

    if GPU and card.card(DEVICE).generation != 9:
        pytest.skip("only Hopper takes this kernel")
    if not GPU:
        monkeypatch.setattr(linear, "card", lambda device: card.Card(4, 227 << 10, 9, True))
        monkeypatch.setattr(card.Card, "launch", {"PDL": False})
    monkeypatch.setattr(linear.rowwise, "activate", None)
    outputs = share * card.card(DEVICE).processors // 8 * 8
    check(ops, dtype, rows, 200, outputs, fused - ({"norm"} if not GPU else set()))


@pytest.mark.gpu
def test_float32_stays_exact_when_the_process_allows_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        check(tuned(), torch.float32, 200, 512, 512, {"residual"})
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2101, 37), (9, 576, 2000), (70, 51, 1031)])
@pytest.mark.only("reference")
def test_the_reference_keeps_its_accuracy_in_16_bits(dtype, rows, inputs, outputs):
    check(REFERENCE, dtype, rows, inputs, outputs, {"norm", "bias", "gated", "residual"})


@pytest.mark.gpu
def test_split_products_of_two_threads_may_overlap():
    ops, x = tuned(), randn(16, 16384, dtype=torch.bfloat16)
    weight, barrier = randn(256, 16384, dtype=torch.bfloat16), threading.Barrier(2, timeout=60)
    expected = ops.linear(x, weight)
    torch.cuda.synchronize()

    def agrees(sign):
        with torch.cuda.stream(torch.cuda.Stream()):
            own = x * sign
            barrier.wait()
            torch.cuda._sleep(400_000_000)  # so that both queues fill before either runs
            return all((result == expected * sign).all() for result in [ops.linear(own, weight) for _ in range(300)])

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(agrees, (1, -1)))
