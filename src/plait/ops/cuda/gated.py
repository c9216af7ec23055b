"""A gated product of many rows on Hopper. It matches cuBLAS's rate, and spares the two halves a trip through memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from plait.ops.cuda.card import Card, Scalar, ceil_div, let_next_start, wait_for_previous
from plait.ops.cuda.rowwise import activated
from plait.ops.cuda.tiles import GATED_ROWS, Tile
from plait.ops.types import Activation

_ROWS = tl.constexpr(GATED_ROWS)
_BAND = tl.constexpr(16)  # tiles of rows that pass the same weights together, which keeps both in the L2 cache


def gated_product(x: Tensor, weight: Tensor, gate: Activation, gpu: Card, tile: Tile) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight) // 2
    out, describe = x.new_empty(rows, outputs), TensorDescriptor.from_tensor
    _gated[(min(gpu.processors, ceil_div(rows, GATED_ROWS) * ceil_div(outputs, tile.rows)),)](
        describe(x, [GATED_ROWS, tile.depth]), describe(weight.view(2, outputs, inputs), [2, tile.rows, tile.depth]),
        describe(out, [GATED_ROWS, tile.rows]), rows,
        OUTPUTS=outputs, INPUTS=inputs, GATE=gate, TILE=tile.rows, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _gated(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, count: Scalar,
    OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, TILE: constexpr, DEPTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program stays on its processor, and loads its next tile while it stores the last."""
    ACROSS: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    let_next_start(PDL)
    wait_for_previous(PDL)
    down = tl.cdiv(count, _ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        band = tile // (_BAND * ACROSS) * _BAND
        within, height = tile - band * ACROSS, tl.minimum(down - band, _BAND)
        row, column = (band + within % height) * _ROWS, within // height * TILE
        row = tl.maximum(tl.minimum(row, count - _ROWS), 0)  # overlapping the tile before is faster than overhanging
        both = tl.zeros([_ROWS, 2 * TILE], tl.float32)
        for begin in range(0, INPUTS, DEPTH):
            both = tl.dot(x.load([row, begin]), weight.load([0, column, begin]).reshape(2 * TILE, DEPTH).T, both)
        first, second = both.reshape(_ROWS, 2, TILE).permute(0, 2, 1).split()
        out.store([row, column], (activated(first, GATE) * second).to(out.dtype))
