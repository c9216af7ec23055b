"""Reading a step's inputs from the token table, and writing its result back."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import FUSE, Pointer, Scalar, ceil_div, power_of_two
from plait.ops.types import Batch, Layout, Shape, Table

_BLOCK = 16


def prepare(layout: Layout, table: Table, shape: Shape) -> Batch:
    fields = layout.rows.new_empty(5, ceil_div(shape.tokens, _BLOCK) * _BLOCK)
    ancestors = layout.rows.new_empty(fields.shape[1], dtype=torch.int64)
    _prepare[(fields.shape[1] // _BLOCK,)](
        fields, ancestors, layout.sizes, layout.rows, layout.starts, layout.offsets,
        table.tokens, table.parents, table.lengths, table.tokens.stride(0), table.parents.stride(0),
        SEQUENCES=power_of_two(len(layout.rows)), BLOCK=_BLOCK, DRAFTS=shape.drafts, FROZEN=shape.frozen,
        **FUSE,
    )  # fmt: skip
    fields = fields[:, : shape.tokens]
    return Batch(shape, layout, fields[0], fields[1:3], fields[3], fields[4], ancestors[: shape.tokens])


def commit(tokens: Tensor, places: Tensor, table: Table) -> None:
    _commit[(len(tokens),)](
        tokens, places, table.tokens, table.lengths, places.stride(0), table.tokens.stride(0), num_warps=1, **FUSE
    )


@triton.jit
def _prepare(
    fields: Pointer, ancestors: Pointer, sizes: Pointer, rows: Pointer, starts: Pointer, offsets: Pointer,
    tokens: Pointer, parents: Pointer, lengths: Pointer, tokens_stride: Scalar, parents_stride: Scalar,
    SEQUENCES: constexpr, BLOCK: constexpr, DRAFTS: constexpr, FROZEN: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sequences, decodes = tl.load(sizes), tl.load(sizes + 1)
    index = tl.arange(0, SEQUENCES)
    ends = tl.load(offsets + 1 + index, mask=index < sequences, other=1 << 30)
    owner = tl.sum((ends[None, :] <= token[:, None]).to(tl.int32), 1)
    live, decoding = owner < sequences, owner < decodes
    row = tl.load(rows + owner, mask=live, other=0)
    first, root = tl.load(starts + owner, mask=live, other=0), tl.load(lengths + row, mask=decoding, other=1) - 1
    node = first + tl.where(live, token - tl.load(offsets + owner), 0)  # from the root, which for a prompt is slot 0
    start, depth, seen = tl.where(decoding, tl.minimum(first, 1), first), node, tl.full([BLOCK], 1, tl.int64)
    if DRAFTS:
        one, depth = seen, tl.where(decoding, tl.minimum(node, 0), node)
        seen = (one << tl.where(decoding, depth - start + 1, 1)) - 1
        above = tl.where(decoding, tl.maximum(node, 0), 0)
        while tl.max(above) > 0:
            depth += (above > 0).to(tl.int32)
            seen |= tl.where(above > 0, one << tl.maximum(above - start, 0), 0)
            above = tl.load(parents + row * parents_stride + above, mask=above > 0, other=0)

    stride = tl.num_programs(0) * BLOCK
    tl.store(fields + token, tl.load(tokens + row.to(tl.int64) * tokens_stride + root + node, mask=live, other=0))
    if FROZEN:
        node = tl.where(live, -1, 0)
        start, depth, seen = node, node, tl.full([BLOCK], 1, tl.int64)
    tl.store(fields + stride + token, row)
    tl.store(fields + 2 * stride + token, root + depth)
    tl.store(fields + 3 * stride + token, root + node)
    tl.store(fields + 4 * stride + token, root + start)
    tl.store(ancestors + token, seen)


@triton.jit(do_not_specialize=["places_stride"])
def _commit(
    sampled: Pointer, places: Pointer, tokens: Pointer, lengths: Pointer, places_stride: Scalar, tokens_stride: Scalar,
) -> None:  # fmt: skip
    sample = tl.program_id(0)
    row, position = tl.load(places + sample), tl.load(places + places_stride + sample)
    tl.store(tokens + row.to(tl.int64) * tokens_stride + position + 1, tl.load(sampled + sample), mask=row > 0)
    tl.store(lengths + row, position + 2, mask=row > 0)
