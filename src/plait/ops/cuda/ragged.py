"""Cuts a step's prompt chunks, or its decode rows, into tiles of tokens, none of which spans two sequences."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar


@triton.jit
def tile_ends(sizes: Pointer, offsets: Pointer, SEQUENCES: constexpr, ROWS: constexpr, PROMPTS: constexpr) -> Block:
    """For each sequence, the number of tiles up to its end."""
    index = tl.arange(0, SEQUENCES)
    live = index < tl.load(sizes)
    firsts, ends = tl.load(offsets + index, mask=live, other=0), tl.load(offsets + index + 1, mask=live, other=0)
    counts = tl.where((firsts >= tl.load(sizes + 2)) == PROMPTS, ends - firsts, 0)
    return tl.cumsum(tl.cdiv(counts, ROWS), 0)


@triton.jit
def find_tile(ends: Block, offsets: Pointer, tile: Scalar, ROWS: constexpr) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Its sequence, that sequence's tokens before it, its first token in the step, and the tokens from there on."""
    sequence = tl.sum((ends <= tile).to(tl.int32))
    skipped = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * ROWS
    first = tl.load(offsets + sequence) + skipped
    return sequence, skipped, first, tl.load(offsets + sequence + 1) - first
