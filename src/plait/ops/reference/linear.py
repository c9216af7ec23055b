"""Matrix products."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from plait.ops.reference.quantized import dequantize
from plait.ops.reference.rowwise import activate, rms_norm
from plait.ops.types import Activation, Norm, Quantized

_WIDEN_FROM_ROWS = 4
_WIDENED_ELEMENTS = 1 << 19  # a slice of weights that stays in the processor's cache as float32


def pack(
    shape: tuple[int, ...], slices: Iterable[Tensor | Quantized], gated: bool, order: Tensor | None = None
) -> Tensor | Quantized:
    """A matrix, or a stack of them, from its rows. If `gated`, each has its gates' rows and then as many more.

    Quantized ones may have an `order`, [matrices, inputs]: the input that each column meets.
    """

    def joined(parts: list[Any]) -> Any:
        return None if parts[0] is None else (parts[0] if len(parts) == 1 else torch.cat(parts)).view(*shape[:-1], -1)

    first, *_ = given = list[Any](slices)
    if isinstance(first, Quantized):
        whole = replace(first, **{name: joined([getattr(part, name) for part in given]) for name in first.ROWWISE})
        return whole if order is None else replace(whole, order=order.view(*shape[:-2], 1, -1).expand(shape))
    return cast(Tensor, joined(given))


def linear(
    x: Tensor,  # [rows, inputs]
    weight: Tensor | Quantized,  # [outputs, inputs]; with a gate, its rows and then as many more
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """norm(x) @ weight.T + bias; then gate(first half) * second half; plus `residual`, which it may overwrite."""
    y = _product(x if norm is None else rms_norm(x, norm), weight)
    if bias is not None:
        y += bias
    if gate:
        first, second = y.chunk(2, dim=1)
        y = activate(first, gate, second)
    return y if residual is None else y.add_(residual)


def clustered(x: Tensor, scores: Tensor, weight: Tensor, members: Tensor, chosen: int) -> Tensor:
    """x @ weight.T for the tokens of each row's `chosen` best clusters, and minus infinity for all others.

    `scores` is [rows, clusters], where the earlier of two equals is better. `members` is [clusters, their token ids].
    """
    best = scores.nan_to_num(0, torch.inf, -torch.inf).sort(descending=True, stable=True).indices[:, :chosen]
    logits = x.new_full((len(x), len(weight)), -torch.inf)
    for row, ids in enumerate(members[best].flatten(1)):
        logits[row, ids] = _product(x[row, None], weight.index_select(0, ids))[0]
    return logits


def _product(x: Tensor, weight: Tensor | Quantized) -> Tensor:
    if isinstance(weight, Tensor) and (len(x) < _WIDEN_FROM_ROWS or not x.is_cpu or _cpu_multiplies(x.dtype)):
        return functional.linear(x, weight)
    # Without 16-bit instructions torch multiplies row by row, several times slower than this.
    columns, step = x.float().T, max(64, _WIDENED_ELEMENTS // x.shape[1])
    parts = (weight[first : first + step] for first in range(0, len(weight), step))
    y = torch.cat([(dequantize(part) if isinstance(part, Quantized) else part.float()) @ columns for part in parts])
    return y.T.to(x.dtype, memory_format=torch.contiguous_format)


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype.itemsize > 2:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    mkldnn = torch.ops.mkldnn
    return bool(mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported())
