"""Between numbers and the codes that stand for them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.config.formats import FP8_MAX, Code, Format
from plait.ops.types import Quantized

_FLOAT16_MAX = torch.finfo(torch.float16).max
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and with the highest bit, their opposites


def quantize(rows: Tensor, form: Format) -> Quantized:
    """Rounds to the nearest. Of integers, a group's largest magnitude takes the lowest code, which has no opposite."""
    inputs, middle = rows.shape[1], 1 << form.bits - 1
    group = min(form.group or inputs, inputs)
    groups = pad(rows.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    lowest, highest = groups.aminmax(dim=2)
    if form.code.startswith("int"):
        scales = (torch.where(highest > -lowest, highest, lowest) / -middle).clamp_(-_FLOAT16_MAX, _FLOAT16_MAX).half()
        factors = groups.new_ones(len(rows), 1)
    else:
        scales, factors = two_levels(
            highest.maximum(-lowest) / (FP8_MAX if form.code == "fp8" else _FP4[-1]), form.code
        )
    numbers = (groups / (scales.float() * factors)[..., None]).nan_to_num_(0).flatten(1)[:, :inputs]
    if form.code == "fp8":
        codes = to_fp8(numbers)
    elif form.code == "fp4":
        steps = numbers.new_tensor(_FP4)
        codes = paired((torch.bucketize(numbers.abs(), (steps[:-1] + steps[1:]) / 2) + 8 * (numbers < 0)).byte())
    else:
        codes = numbers.round_().clamp_(-middle, middle - 1).add_(middle).byte()
        codes = paired(codes) if form.bits == 4 else codes
    zeros = codes.new_full(scales.shape, middle) if form.zeros else None
    return Quantized(codes, scales, zeros, factors, form.code, group, inputs, rows.dtype)


def two_levels(scales: Tensor, code: Code) -> tuple[Tensor, Tensor]:
    """Scales of any size as narrow ones and a factor for each row: a power of two, unless the row has one scale."""
    narrow, scales = torch.float8_e4m3fn if code == "fp4" else torch.float16, scales.float()
    if scales.shape[1] == 1:
        return torch.ones_like(scales).to(narrow), scales
    exponents = scales.abs().amax(1, keepdim=True).frexp().exponent - 8 * (code == "fp4")
    factors = exponents.clamp(min=-126).float().exp2()
    return (scales / factors).to(narrow), factors


def order_of(form: Format, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(form.order or b""), dtype=torch.int32).to(device)


def to_fp8(x: Tensor) -> Tensor:
    """The bytes of the nearest E4M3 numbers. What is too large becomes the largest."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def from_fp8(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def paired(codes: Tensor) -> Tensor:
    """Codes of 4 bits, two to a byte."""
    even = pad(codes, (0, codes.shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4


def unpaired(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def dequantize(matrix: Quantized) -> Tensor:
    """In float32."""
    codes, group = matrix.codes if matrix.bits == 8 else unpaired(matrix.codes), min(matrix.group, matrix.inputs)
    codes = pad(codes[..., : matrix.inputs], (0, -matrix.inputs % group)).unflatten(-1, (-1, group))
    if matrix.code == "fp8":
        groups = from_fp8(codes)
    elif matrix.code == "fp4":
        groups = matrix.factors.new_tensor([*_FP4, *(-step for step in _FP4)])[codes.int()]
    else:
        groups = codes.float().sub_(1 << matrix.bits - 1 if matrix.zeros is None else matrix.zeros[..., None])
    numbers = groups.mul_((matrix.scales.float() * matrix.factors)[..., None]).flatten(-2)[..., : matrix.inputs]
    return (
        numbers if matrix.order is None else numbers.new_empty(numbers.shape).scatter_(-1, matrix.order.long(), numbers)
    )
