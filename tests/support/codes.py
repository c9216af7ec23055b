"""Random quantized matrices, with their numbers worked out apart from the code under test."""

import torch

from plait.config.formats import BITS
from plait.ops.reference.quantized import paired
from plait.ops.types import Quantized
from tests.support.kernels import DEVICE


def _small_floats(exponent_bits, mantissa_bits):
    bias, steps = (1 << exponent_bits - 1) - 1, 1 << mantissa_bits
    sizes = [(m / steps + (e > 0)) * 2.0 ** (max(e, 1) - bias) for e in range(1 << exponent_bits) for m in range(steps)]
    return sizes + [-size for size in sizes]


NUMBERS = {"int8": range(256), "int4": range(16), "fp8": _small_floats(4, 3), "fp4": _small_floats(2, 1)}


def random_codes(rows, inputs, code, group, zeros=False, dtype=torch.float32):
    """And their numbers, whose products with normal inputs are about normal."""
    group, count = group or inputs, 1 << BITS[code]
    codes, points = (torch.randint(count, (rows, n), device=DEVICE) for n in (inputs, -(-inputs // group)))
    if code == "fp8":
        codes[codes % 128 == 127] = 3  # NaN
    scales = (torch.rand(points.shape, device=DEVICE) + 0.3) * (1 - points % 2 * 2)
    scales, own = scales.to(torch.float8_e4m3fn if code == "fp4" else torch.float16), torch.arange(inputs) // group
    numbers = torch.tensor(NUMBERS[code], dtype=torch.float64, device=DEVICE)[codes]
    numbers = (numbers - (points[:, own] if zeros else count // 2 * ("int" in code))) * scales.double()[:, own]
    factors = (1 / numbers.norm(dim=1, keepdim=True)).float()
    codes = paired(codes.byte()) if count == 16 else codes.byte()
    return Quantized(
        codes, scales, points.byte() if zeros else None, factors, code, group, inputs, dtype
    ), numbers * factors
