"""An encoder's attention, straight from the product that made Q, K and V."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda import tiles
from plait.ops.cuda.card import Pointer, Scalar, card, ceil_div, let_next_start, power_of_two, wait_for_previous
from plait.ops.cuda.ragged import find_tile, tile_ends
from plait.ops.cuda.softmax import LOWEST, absorb
from plait.ops.types import Batch


def attend_within(qkv: Tensor, batch: Batch) -> Tensor:
    (tokens, _, heads, dim), layout, gpu = qkv.shape, batch.layout, card(qkv.device)
    out, tile = qkv.new_empty(tokens, heads * dim), tiles.within(gpu, dim, qkv.element_size())
    # Texts are short, so most leave a tile partly empty.
    _within[(heads, 2 * ceil_div(tokens, tile.rows) + tiles.SPARE_TILES)](
        qkv, out, layout.sizes, layout.offsets, dim**-0.5 * math.log2(math.e),
        HEADS=heads, DIM=dim, WIDTH=max(power_of_two(dim), 16), SEQUENCES=power_of_two(len(layout.rows)),
        ROWS=tile.rows, KEYS=tile.depth, num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
    )  # fmt: skip
    return out


@triton.jit
def _within(
    qkv: Pointer, out: Pointer, sizes: Pointer, offsets: Pointer, scale: Scalar,
    HEADS: constexpr, DIM: constexpr, WIDTH: constexpr, SEQUENCES: constexpr, ROWS: constexpr, KEYS: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    PART: tl.constexpr = HEADS * DIM
    ends, dims = tile_ends(sizes, offsets, SEQUENCES, ROWS, True), tl.arange(0, WIDTH)[None, :]
    columns = tl.program_id(0) * DIM + dims
    wait_for_previous(PDL)
    for tile in range(tl.program_id(1), tl.max(ends), tl.num_programs(1)):
        _, skipped, first_token, left = find_tile(ends, offsets, tile, ROWS)
        start, length = (first_token - skipped).to(tl.int64), skipped + left
        text, own = qkv + start * 3 * PART + columns, skipped + tl.arange(0, ROWS)[:, None]
        live = (own < length) & (dims < DIM)
        q = tl.load(text + own * 3 * PART, mask=live, other=0)
        mixed = tl.zeros([ROWS, WIDTH], tl.float32)
        peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(0, length, KEYS):
            here = first + tl.arange(0, KEYS)
            keys, inside = text + (here[:, None] * 3 + 1) * PART, (here[:, None] < length) & (dims < DIM)
            k, v = tl.load(keys, mask=inside, other=0), tl.load(keys + PART, mask=inside, other=0)
            mixed, peak, total = absorb(mixed, peak, total, q, k, v, here[None, :] < length, scale, None)
        tl.store(out + start * PART + own * PART + columns, mixed / total[:, None], mask=live)
