"""What is particular to the CPU's quantized kernels: rounded inputs, sums that must not overflow, and conversions."""

from dataclasses import replace

import pytest
import torch

from plait.config.formats import Format
from plait.ops.cpu.memory import Pool
from plait.ops.cpu.tape import Tape
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import dequantize, from_fp8, paired, quantize, to_fp8
from plait.ops.types import PagedKV, Quantized
from tests.ops.test_latent import ODD, LatentStep
from tests.support.codes import random_codes
from tests.support.kernels import ints, packed, randn, tuned
from tests.support.steps import Step

pytestmark = pytest.mark.only("cpu")
ROUNDED_INPUTS = {False: 1e-2, True: 2e-2}  # of the kernels that round a block of inputs to 8 bits, by `coarse`
FINITE = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)  # of E4M3


@pytest.fixture
def coarse(back_end, bits):
    """Whether inputs are scaled down so that a block's products can be summed in 16 bits."""
    return (back_end, bits) == ("avx2", 8)


def error(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("inputs", "group"), [(96, 32), (301, 128), (75, 16), (131, 7), (100, 40), (77, 4096), (9, 1)])
def test_any_group_size_with_and_without_zero_points(bits, zeros, inputs, group, coarse):
    torch.manual_seed(0)
    matrix, numbers = random_codes(71, inputs, f"int{bits}", group, zeros)
    x, ids = randn(53, inputs) * torch.linspace(1, 3, inputs), ints([70, 0, 33])
    exact = torch.randint(-1, 2, x.shape) * x[:, :1]
    exact *= (torch.arange(inputs) - torch.arange(53)[:, None]) % (32 if coarse else 1) == 0  # so none is rounded
    for ops, tolerance in ((REFERENCE, 1e-6), (tuned(), 3 * ROUNDED_INPUTS[coarse])):
        weight = packed(ops, matrix)
        assert error(ops.linear(x, weight), x.double() @ numbers.T) < tolerance
        torch.testing.assert_close(ops.linear(exact, weight).double(), exact.double() @ numbers.T, atol=3e-5, rtol=0)
        assert error(ops.gather(weight, ids, 3.0), numbers[ids] * 3) < 1e-6


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_and_inputs_overflow_nothing(bits, sign, coarse):
    matrix, _ = random_codes(4, 64, f"int{bits}", 32, False)
    matrix.codes[0], matrix.codes[1], matrix.codes[2, ::2], matrix.codes[2, 1::2] = 255, 0, 255, 0
    x = sign * torch.tensor([[1.0] * 64, [1, 1, -1, -1] * 16, [1, -1] * 32])
    expected = x @ dequantize(matrix).T
    rtol = 0.04 if coarse else 1e-5  # otherwise these inputs survive rounding
    torch.testing.assert_close(tuned().linear(x, packed(tuned(), matrix)), expected, atol=1e-4, rtol=rtol)


@pytest.mark.parametrize("bits", [4, 8])
def test_inputs_that_each_meet_the_extreme_code_of_their_sign_overflow_nothing(bits):
    """Nor if all of them round away from zero, as some of the rows with few distinct sizes do."""
    torch.manual_seed(0)
    sizes = torch.rand(600, 32).pow(torch.rand(600, 1) * 12)
    sizes[:300] = 1
    sizes[:300, :4:2] = torch.linspace(1, 20, 300)[:, None]
    x = sizes * torch.where(torch.rand(600, 32) < torch.rand(600, 1), 1, -1)
    codes = (torch.cat([x > 0, x < 0]) * ((1 << bits) - 1)).byte()
    scales = torch.ones(len(codes), 1).half()
    matrix = Quantized(
        paired(codes) if bits == 4 else codes, scales, None, scales.float(), f"int{bits}", 32, 32, x.dtype
    )
    missed = tuned().linear(x, packed(tuned(), matrix)) - x @ dequantize(matrix).T
    assert (missed.abs() < 0.1 * (1 << bits - 1) * sizes.sum(1, keepdim=True)).all()


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16, "int8", "int4", "fp8", "fp4"])
def test_a_row_has_the_same_result_in_any_batch_and_nan_spoils_no_other(kind):
    dtype = torch.float32 if isinstance(kind, str) else kind
    x, weight = randn(61, 97, dtype=dtype), randn(70, 97, dtype=dtype)
    x[1, 5], x[2] = torch.nan, 0
    ops, weight = tuned(), packed(tuned(), quantize(weight, Format(kind, 32)) if isinstance(kind, str) else weight)
    whole = ops.linear(x, weight)
    assert whole[1].isnan().all() and not whole[2].any() and whole[3:].isfinite().all()
    for count in (*range(1, 18), 49):
        assert torch.equal(ops.linear(x[-count:], weight), whole[-count:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_tied_embedding_reads_its_rows_back_from_the_packed_head(dtype):
    table, ids = randn(131, 45, dtype=dtype), ints([130, 7, 64, 0])
    assert torch.equal(tuned().gather(packed(tuned(), table), ids), table[ids])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "group"), [(96, 32), (301, 32), (5, 3), (77, 0)])
def test_the_kernel_rounds_to_the_references_codes(bits, dtype, inputs, group):
    rows = randn(9, inputs + 3, dtype=dtype, scale=0.03)[:, 3:]
    rows[0], rows[1], rows[2, 1], rows[3] = 0, 1e-7, 6e4, rows[3].abs()
    own, reference = (
        ops.quantize(rows, Format(f"int{bits}", group, zeros=inputs == 96)) for ops in (tuned(), REFERENCE)
    )
    assert torch.equal(own.scales, reference.scales) and torch.equal(dequantize(own), dequantize(reference))


@pytest.mark.parametrize("code", ["fp8", "fp4"])
def test_every_float_code_and_scale_is_read_exactly(code):
    if code == "fp8":
        codes, scales = torch.stack([FINITE.roll(by) for by in range(5)]), torch.ones(5, 16).half()
    else:
        codes = paired((torch.arange(254)[:, None] + torch.arange(254)).byte() % 16)
        scales = FINITE.view(torch.float8_e4m3fn)[:, None].expand(-1, 16)
    matrix = Quantized(codes, scales, None, torch.ones(len(codes), 1), code, 16, 254, torch.float32)
    weight, numbers = packed(tuned(), matrix), dequantize(matrix)
    assert torch.equal(tuned().linear(torch.eye(254), weight), numbers.T)
    assert torch.equal(tuned().gather(weight, ints(range(len(codes)))), numbers)


@pytest.mark.parametrize("form", [Format("fp8"), Format("fp8", 128), Format("fp4", 16), Format("fp4", 32)], ids=str)
def test_float_codes_take_the_memory_that_their_format_says(form):
    weight = packed(tuned(), quantize(randn(128, 2048), form))
    assert len(weight.memory) == pytest.approx(128 * 2048 * form.weight_bytes, rel=0.02)


@pytest.mark.parametrize("step", [([(0, 1)], [], 0), ([], [(0, 1)], 0)], ids=["decode", "prefill"])
def test_the_cache_rounds_to_the_nearest_e4m3_number_and_reads_each_back(step):
    """A lone token's result is its value. These are the numbers, their ties, and the neighbours of those."""
    numbers = from_fp8(FINITE).sort().values
    ties, beyond = (numbers[1:] + numbers[:-1]) / 2, torch.tensor([464, 480, 1e9, torch.inf, -torch.inf, 1e-30, -1e-30])
    values = torch.cat([numbers, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), beyond])
    step = Step(step, (1, 1, len(values)), torch.float32)
    step.attend = replace(step.attend, scales=torch.tensor([[3.0], [0.25]]))
    step.qkv[0, -len(values) :], planes = values / 4, torch.full(step.planes.shape, 255, dtype=torch.uint8)
    _, out = step.run(tuned(), planes)
    assert torch.equal(planes[1, 1, 0, 0], to_fp8(values))
    assert torch.equal(out[0], from_fp8(to_fp8(values)) / 4)


def test_a_tape_reads_the_caches_scales_when_it_runs():
    step, ops, scales = LatentStep(([(0, 1)], [(0, 5)], 0), 2, ODD, torch.float32), tuned(), torch.ones(2, 1)
    keys, batch = (
        torch.zeros_like(step.planes[:, 0], dtype=torch.uint8),
        ops.prepare(step.layout, step.table, step.shape),
    )
    given = (
        step.q,
        step.kv,
        batch,
        PagedKV(keys, keys, step.pages),
        replace(step.layer, attend=replace(step.attend, scales=scales)),
    )
    with (tape := Tape(Pool())).record():
        out = ops.latent(*given)
    before, scales[0] = out.clone(), 0.3
    tape.replay()
    assert torch.equal(out, ops.latent(*given)) and not torch.equal(out, before)


@pytest.mark.only("reference")
@pytest.mark.parametrize(("bits", "expected"), [(8, 0.006), (4, 0.09)])
def test_rounding_errs_as_little_as_its_steps_allow(bits, expected):
    torch.manual_seed(0)
    rows = torch.randn(64, 1001) * 0.02
    rows[0], rows[1, :32] = 0, 1e-12
    back = dequantize(quantize(rows, Format(f"int{bits}", 32)))
    assert not back[0].any() and back.isfinite().all()
    assert 0.8 * expected < (back - rows).norm() / rows.norm() < expected
