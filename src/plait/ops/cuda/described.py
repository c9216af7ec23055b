"""Products of many rows through Hopper's copy engine, which cuBLAS has no faster way to do.

They match its rate, and spare a gate's two halves, or the residual of an FP8 product, a trip through memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from plait.ops.cuda.card import Card, Pointer, Scalar, ceil_div, let_next_start, wait_for_previous
from plait.ops.cuda.products import finish
from plait.ops.cuda.tiles import Tile
from plait.ops.types import Activation

_BAND = tl.constexpr(16)  # tiles of rows that pass the same weights together, which keeps both in the L2 cache


def described_product(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    gate: Activation | None,
    gpu: Card,
    tiling: tuple[Tile, int],
    after: tuple[Tensor | None, ...] = (None,) * 4,
) -> Tensor:
    """`after` are the factors of the rows of `x` and of `weight`, the bias and the residual."""
    (rows, outputs), (tile, block), halves = out.shape, tiling, 2 if gate else 1
    inputs, describe = x.shape[1], TensorDescriptor.from_tensor
    _described[(min(gpu.processors, ceil_div(rows, block) * ceil_div(outputs, tile.rows)),)](
        describe(x, [block, tile.depth]), describe(weight.view(halves, -1, inputs), [halves, tile.rows, tile.depth]),
        describe(out, [block, tile.rows]) if after[-1] is None else out, *after, rows,
        OUTPUTS=outputs, INPUTS=inputs, GATE=gate, ROWS=block, TILE=tile.rows, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
    )  # fmt: skip
    return out


@triton.jit
def banded(tile: Scalar, down: Scalar, ACROSS: constexpr) -> tuple[Scalar, Scalar]:
    """Where a tile lies among the tiles of rows, and among those of outputs."""
    band = tile // (_BAND * ACROSS) * _BAND
    within, height = tile - band * ACROSS, tl.minimum(down - band, _BAND)
    return band + within % height, within // height


@triton.jit(do_not_specialize=["count"])
def _described(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, gains: Pointer, factors: Pointer,
    bias: Pointer, residual: Pointer, count: Scalar,
    OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, ROWS: constexpr, TILE: constexpr, DEPTH: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """A program stays on its processor, and loads its next tile while it stores the last."""
    ACROSS: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    LINES: tl.constexpr = TILE if GATE is None else 2 * TILE
    let_next_start(PDL)
    wait_for_previous(PDL)
    down = tl.cdiv(count, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        block, across = banded(tile, down, ACROSS)
        row, column = block * ROWS, across * TILE
        row = tl.maximum(tl.minimum(row, count - ROWS), 0)  # overlapping the tile before is faster than overhanging
        both = tl.zeros([ROWS, LINES], tl.float32)
        for begin in range(0, INPUTS, DEPTH):
            both = tl.dot(x.load([row, begin]), weight.load([0, column, begin]).reshape(LINES, DEPTH).T, both)
        first, second = both, both
        if GATE is not None:
            first, second = both.reshape(ROWS, 2, TILE).permute(0, 2, 1).split()
        rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, TILE)[None, :]
        if gains is not None:
            gain, own = tl.load(gains + rows, mask=rows < count), factors + tl.minimum(columns, OUTPUTS - 1)
            first = first * gain * tl.load(own)
            if GATE is not None:
                second = second * gain * tl.load(own + OUTPUTS)
        result = finish(first, second, bias, 0, columns, OUTPUTS, GATE)
        if residual is None:
            out.store([row, column], result.to(out.dtype))
        else:  # then `out` is a pointer, since shared memory has no room for both on their way
            places, inside = rows.to(tl.int64) * OUTPUTS + columns, (columns < OUTPUTS) & (rows < count)
            tl.store(
                out + places, result.to(out.dtype.element_ty) + tl.load(residual + places, mask=inside), mask=inside
            )
