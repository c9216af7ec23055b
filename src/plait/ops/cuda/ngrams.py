"""Embeddings of each token together with the few before it. The tables may be in pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import FUSE, Pointer, Scalar, power_of_two
from plait.ops.types import Batch, Grams, Table


def ngrams(batch: Batch, table: Table, grams: Grams) -> Tensor:
    (count, longest), width = grams.factors.shape, grams.tables[0].shape[1]
    out = batch.ids.new_empty(batch.shape.tokens, count * width, dtype=grams.dtype)
    _ngrams[(len(out), count)](
        out, grams.addresses, grams.heights, grams.factors, batch.places[0], batch.slots, table.tokens, table.parents,
        table.lengths, table.tokens.stride(0), table.parents.stride(0), grams.scale,
        EOS=grams.eos, LONGEST=longest, WIDTH=width, BLOCK=power_of_two(width), num_warps=1, **FUSE,
    )  # fmt: skip
    return out


@triton.jit
def _ngrams(
    out: Pointer, addresses: Pointer, heights: Pointer, factors: Pointer, rows: Pointer, slots: Pointer,
    tokens: Pointer, parents: Pointer, lengths: Pointer, tokens_stride: Scalar, parents_stride: Scalar, scale: Scalar,
    EOS: constexpr, LONGEST: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    token, table = tl.program_id(0), tl.program_id(1)
    row, slot = tl.load(rows + token), tl.load(slots + token)
    root = tl.load(lengths + row) - 1
    tokens += row.to(tl.int64) * tokens_stride
    total = tl.load(tokens + slot) * tl.load(factors + table * LONGEST)
    for back in tl.static_range(1, LONGEST):
        slot = root + tl.load(parents + row * parents_stride + slot - root, mask=slot > root, other=slot - root - 1)
        earlier = tl.load(tokens + slot, mask=slot >= 0, other=EOS)
        total += tl.where(earlier == EOS, 0, earlier) * tl.load(factors + table * LONGEST + back)
        slot = tl.where(earlier == EOS, -1, slot)
    source, dims = tl.load(addresses + table).to(out.dtype), tl.arange(0, BLOCK)
    found = tl.load(source + total % tl.load(heights + table) * WIDTH + dims, mask=dims < WIDTH)
    target = out + (token.to(tl.int64) * tl.num_programs(1) + table) * WIDTH
    tl.store(target + dims, found.to(tl.float32) * scale, mask=dims < WIDTH)
