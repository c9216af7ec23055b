"""Matrix products."""

from functools import cache
from typing import cast

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability
from torch.nn import functional

from plait.ops.reference.rowwise import activate, rms_norm
from plait.ops.types import Activation, Norm

_PACKED_FOR_ROWS = 16  # a hint; the result serves any number
_FLOAT16_MAX = torch.finfo(torch.float16).max
_WIDEN_FROM_ROWS = 4
_WIDENED_ELEMENTS = 1 << 19  # a slice of weights that stays in the processor's cache as float32


def pack(weight: Tensor) -> Tensor:
    """A matrix in the form that `linear` reads fastest. No other op can read the result."""
    if not weight.is_cpu or weight.element_size() != 2:
        return weight
    if weight.dtype == torch.bfloat16 and get_cpu_capability() == "AVX512" and _cpu_multiplies(weight.dtype):
        return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS))
    if not _cpu_multiplies(weight.dtype) and _has_fbgemm() and weight.abs().max() <= _FLOAT16_MAX:
        # FBGEMM widens float16 in registers, so that six rows cost little more than one. That type holds a bfloat16
        # weight exactly, or if it is tiny to within 3e-8.
        return cast(Tensor, torch.ops.quantized.linear_prepack_fp16(weight.float(), None))
    return weight


def linear(
    x: Tensor,  # [rows, inputs]
    weight: Tensor,  # [outputs, inputs], packed or not; with a gate, its rows and then as many more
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


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if isinstance(weight, torch.ScriptObject):
        return cast(Tensor, torch.ops.quantized.linear_dynamic_fp16(x.float(), weight)).to(x.dtype)
    if weight.is_mkldnn:
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, None, "none", [], ""))
    if len(x) < _WIDEN_FROM_ROWS or not x.is_cpu or _cpu_multiplies(x.dtype):
        return functional.linear(x, weight)
    # Without 16-bit instructions torch multiplies row by row, several times slower than this.
    columns = x.float().T
    y = torch.cat([part.float() @ columns for part in weight.split(max(64, _WIDENED_ELEMENTS // x.shape[1]))])
    return y.T.to(x.dtype, memory_format=torch.contiguous_format)


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    mkldnn = torch.ops.mkldnn
    return bool(mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported())


def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
