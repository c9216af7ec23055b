"""Finding drafts in a row's own tokens, verifying drafts, and moving the accepted ones' keys into place."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import FUSE, Pointer, Scalar, ceil_div, power_of_two
from plait.ops.cuda.rotate import PAGE
from plait.ops.types import Paths, States, Table

FIELDS = tl.constexpr(Paths.FIELDS)
_SEARCHED, _MOVED = 2048, 1024  # tokens and numbers at a time


def look_up(rows: Tensor, table: Table, count: int, matches: range) -> None:
    _look_up[(len(rows),)](
        rows, table.tokens, table.lengths, table.offered, table.tokens.stride(0), count,
        SHORTEST=matches[0], LONGEST=matches[-1], BLOCK=_SEARCHED, num_warps=8, **FUSE,
    )  # fmt: skip


def accept(sampled: Tensor, places: Tensor, spans: Tensor, table: Table, nodes: int) -> Paths:
    cells = sampled.new_empty(len(spans) - 1, Paths.FIELDS + 2 * nodes)
    _accept[(len(cells),)](
        cells, sampled, places, spans, table.tokens, table.parents, table.lengths, table.offered, places.stride(0),
        table.tokens.stride(0), table.parents.stride(0), NODES=nodes, BLOCK=power_of_two(nodes), num_warps=1, **FUSE,
    )  # fmt: skip
    return Paths(cells)


def move(stack: States, paths: Paths) -> None:
    _, layers, heads, _, dim = stack.buffer.shape
    _move[(ceil_div(heads * dim, _MOVED), layers, len(paths.cells))](
        paths.cells, paths.cells.stride(0), stack.buffer, *stack.buffer.stride()[:2], stack.table,
        stack.table.stride(0), HEADS=heads, DIM=dim, BLOCK=_MOVED, **FUSE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _look_up(
    rows: Pointer, tokens: Pointer, lengths: Pointer, offered: Pointer, stride: Scalar, count: Scalar,
    SHORTEST: constexpr, LONGEST: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.load(rows + tl.program_id(0))
    length = tl.load(lengths + row)
    tokens += row.to(tl.int64) * stride
    best = tl.zeros([BLOCK], tl.int64)  # a match's length above its end
    for first in range(0, length - 1, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        alive, matched = ends < length - 1, tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(LONGEST):  # no load waits for another
            earlier = tl.load(tokens + ends - back, mask=(ends < length) & (ends >= back), other=-1)
            alive &= earlier == tl.load(tokens + length - 1 - back, mask=back < length, other=-2)
            matched += alive
        best = tl.maximum(best, matched << 32 | ends)
    winner = tl.max(best)
    found = winner >> 32 >= SHORTEST
    source, drafts = tl.where(found, winner.to(tl.int32) + 1, length - 1), tl.arange(0, 64)
    tl.store(tokens + length + drafts, tl.load(tokens + source + drafts % (length - source)), mask=drafts < count)
    tl.store(offered + row, tl.where(found, count, 0))


@triton.jit(do_not_specialize=["places_stride"])
def _accept(
    cells: Pointer, sampled: Pointer, places: Pointer, spans: Pointer, tokens: Pointer, parents: Pointer,
    lengths: Pointer, offered: Pointer, places_stride: Scalar, tokens_stride: Scalar, parents_stride: Scalar,
    NODES: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    sequence, node = tl.program_id(0), tl.arange(0, BLOCK)
    first = tl.load(spans + sequence)
    row, root = tl.load(places + first), tl.load(places + places_stride + first)
    drafts = tl.minimum(tl.load(spans + sequence + 1) - first - 1, tl.load(offered + row))
    tokens += row.to(tl.int64) * tokens_stride + root
    live = (node > 0) & (node <= drafts)
    parent = tl.load(parents + row * parents_stride + node, mask=live, other=0)
    right = live & (tl.load(tokens + node, mask=live, other=0) == tl.load(sampled + first + parent))

    path, length, last = tl.zeros([BLOCK], tl.int32), 1, 0
    child = tl.min(tl.where(right & (parent == 0), node, BLOCK))
    while child < BLOCK:
        path = tl.where(node == length, child, path)
        length, last = length + 1, child
        child = tl.min(tl.where(right & (parent == last), node, BLOCK))
    kept = tl.load(sampled + first + path, mask=node < length, other=0)
    tl.debug_barrier()
    tl.store(tokens + 1 + node, kept, mask=node < length)
    tl.store(lengths + row, root + 1 + length)

    cells += sequence * (FIELDS + 2 * NODES)
    fields = (row, root, length, drafts, first + last)
    for field in tl.static_range(FIELDS):
        tl.store(cells + field, fields[field])
    tl.store(cells + FIELDS + node, path, mask=node < NODES)
    tl.store(cells + FIELDS + NODES + node, kept, mask=node < NODES)


@triton.jit
def read_path(cells: Pointer, stride: Scalar, sequence: Scalar) -> tuple[Scalar, Scalar, Scalar, Pointer]:
    """Its row, root and length, and where its nodes are."""
    cells += sequence * stride
    return tl.load(cells), tl.load(cells + 1), tl.load(cells + 2), cells + FIELDS


@triton.jit
def _move(
    cells: Pointer, cells_stride: Scalar, stack: Pointer, page_stride: constexpr, layer_stride: constexpr,
    table: Pointer, table_stride: Scalar,
    HEADS: constexpr, DIM: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A node never lies before its depth, so going down the path overwrites none that is still to be moved."""
    row, root, length, path = read_path(cells, cells_stride, tl.program_id(2))
    index, pages = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), table + row * table_stride
    own = stack + tl.program_id(1).to(tl.int64) * layer_stride + index // DIM * (PAGE * DIM) + index % DIM
    for depth in range(1, length):
        source, target = root + tl.load(path + depth), root + depth
        moved = index < tl.where(source == target, 0, HEADS * DIM)
        values = tl.load(own + tl.load(pages + source // PAGE).to(tl.int64) * page_stride + source % PAGE * DIM, moved)
        tl.store(own + tl.load(pages + target // PAGE).to(tl.int64) * page_stride + target % PAGE * DIM, values, moved)
