"""Matrix products, chosen by the number of rows: one, a few, or enough for cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda import rowwise, tiles
from plait.ops.cuda.card import (
    Pointer,
    Scalar,
    arrivals,
    card,
    ceil_div,
    let_next_start,
    power_of_two,
    prefetch,
    wait_for_previous,
)
from plait.ops.cuda.described import described_product
from plait.ops.cuda.packed import packed_product, readied, takes_fp8
from plait.ops.cuda.packing import Packed, gather
from plait.ops.cuda.products import finish, row_products, store_result
from plait.ops.types import Activation, Norm
from plait.protocol.limits import WIDENED_FROM


def linear(
    x: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if isinstance(weight, Packed):
        if len(x) < WIDENED_FROM or x.dtype == torch.float32 or takes_fp8(weight, x):
            return packed_product(x, weight, bias, norm, gate, residual)
        # So many rows repay a copy of the matrix for the time of one product, which cuBLAS then does far faster.
        if weight.order is not None:
            x, norm = readied(x, weight, norm)[0], None
        weight = gather(weight, None)
    # cuBLAS may round float32 products to TF32, by a setting that belongs to the whole process.
    if len(x) > tiles.FEW_ROWS and (x.dtype != torch.float32 or not _tf32_allowed()):
        return _many_rows(x if norm is None else rowwise.rms_norm(x, norm), weight, bias, gate, residual)
    return product(x, weight, bias, norm, x.dtype, gate, residual)


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    dtype: torch.dtype,
    gate: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear` in Triton, with a result of any type. Without a gate, the weights may be float32 where `x` is not."""
    (rows, inputs), gated = x.shape, gate is not None
    outputs = weight.shape[0] // (2 if gated else 1)
    out, gpu = x.new_empty(rows, outputs, dtype=dtype), card(x.device)
    if rows == 1:
        tile = tiles.one_row(outputs, inputs, gated)
        _one_row[(ceil_div(outputs, tile.rows),)](
            x, weight, bias, residual, out, *rowwise.norming(norm),
            OUTPUTS=outputs, INPUTS=inputs, GATE=gate, TILE=tile.rows, DEPTH=tile.depth,
            num_warps=tile.warps, **gpu.launch,
        )  # fmt: skip
        return out

    x = x if norm is None else rowwise.rms_norm(x, norm)
    block = min(max(power_of_two(rows), 16), tiles.FEW_ROWS)
    tile = tiles.few_rows(gpu, block, outputs, inputs, gated, weight.element_size())
    splits = tile.splits if rows <= block else 1
    parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if splits > 1 else None
    _few_rows[(ceil_div(outputs, tile.rows), splits, ceil_div(rows, block))](
        x, weight, bias, residual, out, parts, arrivals(x.device), rows, x.stride(0),
        OUTPUTS=outputs, INPUTS=inputs, GATE=gate, ROWS=block, TILE=tile.rows, DEPTH=tile.depth, SPLITS=splits,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
    )  # fmt: skip
    return out


def _tf32_allowed() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _many_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Activation | None, residual: Tensor | None
) -> Tensor:
    if residual is not None and bias is None and not gate:
        return residual.addmm_(x, weight.T)
    gpu, plain = card(x.device), bias is None and x.is_contiguous()
    if gate and plain and (tile := tiles.gated(gpu, len(x), len(weight) // 2, x.shape[1], x.element_size())):
        y = described_product(x, weight, x.new_empty(len(x), len(weight) // 2), gate, gpu, (tile, tiles.GATED_ROWS))
    else:
        y = torch.nn.functional.linear(x, weight, bias)
        if gate:
            first, second = y.chunk(2, dim=1)
            y = rowwise.activate(first, gate, second)
    return y if residual is None else y.add_(residual)


@triton.jit
def _one_row(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer, norm: Pointer, eps: Scalar,
    OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, TILE: constexpr, DEPTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    first, second = row_products(x, weight, columns, norm, eps, OUTPUTS, INPUTS, GATE, TILE, DEPTH, PDL)
    store_result(finish(first, second, bias, 0, columns, OUTPUTS, GATE), residual, out, columns, columns < OUTPUTS)


@triton.jit(do_not_specialize=["count"])
def _few_rows(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer, parts: Pointer, arrivals: Pointer,
    count: Scalar, stride: Scalar,
    OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, ROWS: constexpr, TILE: constexpr, DEPTH: constexpr,
    SPLITS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    SHARE: tl.constexpr = (INPUTS + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    tile, split = tl.program_id(0), tl.program_id(1)
    columns = (tile * TILE + tl.arange(0, TILE))[:, None]
    rows = (tl.program_id(2) * ROWS + tl.arange(0, ROWS))[None, :].to(tl.int64)
    weights = weight + tl.minimum(columns, OUTPUTS - 1).to(tl.int64) * INPUTS
    lines = tl.minimum(split * SHARE + tl.minimum(tl.arange(0, 8) * 64, SHARE - 1), INPUTS - 1)[None, :]
    prefetch(weights + lines, PDL)
    if GATE is not None:
        prefetch(weights + OUTPUTS * INPUTS + lines, PDL)
    wait_for_previous(PDL)

    # The weights are the product's left side, which the tensor cores want to be the tall one.
    first, second = tl.zeros([TILE, ROWS], tl.float32), tl.zeros([TILE, ROWS], tl.float32)
    for begin in range(0, SHARE, DEPTH):
        inputs = split * SHARE + begin + tl.arange(0, DEPTH)
        inside = inputs < INPUTS
        values = tl.load(x + rows * stride + inputs[:, None], mask=inside[:, None] & (rows < count), other=0)
        block = tl.load(weights + inputs[None, :], mask=inside[None, :], other=0)
        if block.dtype != values.dtype:  # as the sum of two narrow parts, it still runs on the tensor cores
            rounded = block.to(values.dtype)
            first = tl.dot(rounded, values, first)
            block = (block - rounded.to(tl.float32)).to(values.dtype)
        first = tl.dot(block, values, first, input_precision="ieee")
        if GATE is not None:
            block = tl.load(weights + OUTPUTS * INPUTS + inputs[None, :], mask=inside[None, :], other=0)
            second = tl.dot(block, values, second, input_precision="ieee")

    places, mask = rows * OUTPUTS + columns, (rows < count) & (columns < OUTPUTS)
    if SPLITS == 1:
        store_result(finish(first, second, bias, 0, columns, OUTPUTS, GATE), residual, out, places, mask)
    else:
        # The last program to arrive adds the parts, in a fixed order so that the result is always the same.
        tl.store(parts + split * count * OUTPUTS + places, first, mask=mask)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) == SPLITS - 1:
            tl.store(arrivals + tile, 0)
            total = tl.zeros([TILE, ROWS], tl.float32)
            for part in tl.static_range(SPLITS):
                total += tl.load(parts + part * count * OUTPUTS + places, mask=mask, cache_modifier=".cg")
            store_result(finish(total, total, bias, 0, columns, OUTPUTS, None), residual, out, places, mask)
