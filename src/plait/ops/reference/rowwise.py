"""Lookups, norms and activations. An input's rows may lie any distance apart."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from plait.ops.reference.quantized import dequantize
from plait.ops.types import Activation, Norm, Quantized

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "exact_gelu": functional.gelu,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def gather(table: Tensor | Quantized, indices: Tensor, scale: float = 1.0) -> Tensor:
    rows = table.index_select(0, indices) if isinstance(table, Tensor) else dequantize(table[indices]).to(table.dtype)
    return rows if scale == 1 else rows.mul_(scale)


def rms_norm(
    x: Tensor, norm: Norm, *, gate: Tensor | None = None, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """(norm(x) * silu(gate) + residual) * scale. A row wider than the norm's weight is normed part by part."""
    width = len(norm.weight)
    parts = x if x.shape[-1] == width else x.unflatten(-1, (-1, width))
    if norm.weight.dtype == x.dtype:
        y = torch.rms_norm(parts, (width,), norm.weight, norm.eps)
    else:
        y = torch.rms_norm(parts.to(norm.weight.dtype), (width,), norm.weight, norm.eps).to(x.dtype)
    if parts is not x:
        y = y.flatten(-2)
    if gate is not None:
        y *= functional.silu(gate)
    if residual is not None:
        y += residual
    return y if scale is None else y.mul_(scale)


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    """activation(x) * up, as [rows, width]. `x` may also be [rows, heads, width / heads]."""
    y = _ACTIVATIONS[activation](x).flatten(1)
    return y if up is None else y.mul_(up)


def cap(x: Tensor, limit: float) -> Tensor:
    """limit * tanh(x / limit). It may overwrite `x`."""
    return x.float().div_(limit).tanh_().mul_(limit).to(x.dtype)
