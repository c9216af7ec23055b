"""Matrix products."""

from math import ceil

import torch
from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.packing import Packed
from plait.ops.cpu.tape import new
from plait.ops.types import Activation, Clamp, Norm


def linear(
    kernels: Kernels,
    x: Tensor,
    weight: Packed | Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if isinstance(weight, Packed):
        return product(kernels, x, weight, bias, x.dtype, norm=norm, gate=gate, residual=residual)
    assert gate is None and residual is None, "only a packed matrix takes these"
    return plain(kernels, x, weight, bias, norm, x.dtype)


def product(
    kernels: Kernels,
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    norm: Norm | None = None,
    gate: Activation | Clamp | None = None,
    residual: Tensor | None = None,
    sources: Tensor | None = None,
    blocks: Tensor | None = None,
) -> Tensor:
    """For a stack, `blocks` says which matrix takes which rows, and `sources` which row of `x` each of those is."""
    count, matrix = x.shape[0] if sources is None else sources.shape[0], weight.struct
    assert matrix.gated == (gate is not None) and x.shape[1] == matrix.inputs
    assert residual is None or residual.dtype == dtype
    inputs, out = new(torch.uint8, count, weight.input_bytes), new(dtype, count, matrix.outputs)
    ready = inputs, weight.input_bytes
    stack = blocks, 0 if blocks is None else len(blocks)
    kernels("inputs", count, weight.struct, structs.rows(x), sources, structs.norm(norm), ready, stack)
    whole = matrix.gated or blocks is not None or count <= kernels.constant("few_rows")
    pieces = 1 if whole else kernels.constant("pieces")
    tasks = matrix.panels * pieces * (ceil(count / kernels.constant("block_rows")) if blocks is None else len(blocks))
    after = structs.rows(bias), structs.activation(gate), structs.rows(residual), structs.rows(out)
    kernels("linear", tasks, weight.struct, ready, count, pieces, blocks, after)
    return out


def plain(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm | None, dtype: torch.dtype
) -> Tensor:
    """With a matrix that is not packed. The bias may end before the outputs do."""
    out = new(dtype, len(x), len(weight))
    tasks = ceil(len(x) / kernels.constant("plain_rows")) * ceil(len(weight) / kernels.constant("chunk"))
    inputs, added = (
        (structs.rows(x), *x.shape, structs.norm(norm)),
        (structs.row(bias), 0 if bias is None else len(bias)),
    )
    kernels("plain", tasks, inputs, structs.rows(weight), len(weight), added, structs.rows(out))
    return out


def clustered(kernels: Kernels, x: Tensor, scores: Tensor, weight: Tensor, members: Tensor, chosen: int) -> Tensor:
    best, out = new(torch.int32, len(x), chosen), new(x.dtype, len(x), len(weight))
    job = *map(structs.rows, (x, scores, weight)), x.shape[1], *members.shape, chosen, members, best, structs.rows(out)
    kernels("choose_clusters", len(x), job)
    kernels("score_clusters", len(x) * chosen, job)
    return out
