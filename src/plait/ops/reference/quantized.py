"""Between numbers and the integers that stand for them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.ops.types import Quantized

_FLOAT16_MAX = torch.finfo(torch.float16).max


def quantize(rows: Tensor, bits: int, group: int) -> Quantized:
    """Rounds to the nearest. A group's largest magnitude takes the lowest code, which has no opposite."""
    inputs, middle = rows.shape[1], 1 << bits - 1
    groups = pad(rows.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    lowest, highest = groups.amin(2), groups.amax(2)
    scales = (torch.where(highest > -lowest, highest, lowest) / -middle).clamp_(-_FLOAT16_MAX, _FLOAT16_MAX).half()
    rounded = (groups / scales[..., None].float()).nan_to_num_(0).round_().clamp_(-middle, middle - 1)
    codes = rounded.add_(middle).flatten(1)[:, :inputs].to(torch.uint8)
    return Quantized(paired(codes) if bits == 4 else codes, scales, None, bits, group, inputs, rows.dtype)


def paired(codes: Tensor) -> Tensor:
    """Codes of 4 bits, two to a byte."""
    even = pad(codes, (0, codes.shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4


def dequantize(matrix: Quantized) -> Tensor:
    """In float32."""
    codes = matrix.codes if matrix.bits == 8 else torch.stack([matrix.codes & 15, matrix.codes >> 4], -1).flatten(-2)
    group = min(matrix.group, matrix.inputs)
    groups = pad(codes[..., : matrix.inputs], (0, -matrix.inputs % group)).unflatten(-1, (-1, group)).float()
    groups -= 1 << matrix.bits - 1 if matrix.zeros is None else matrix.zeros[..., None]
    numbers: Tensor = groups.mul_(matrix.scales[..., None]).flatten(-2)
    return numbers[..., : matrix.inputs]
