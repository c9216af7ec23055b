"""Attention for a ragged batch of prompt chunks. The result replaces the queries."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.softmax import LOWEST, absorb, load_keys


@triton.jit
def _edge(
    mixed: Block, peak: Block, total: Block, q: Block, keys: Pointer, values: Pointer, pages: Pointer,
    page_stride: constexpr, head: Scalar, own: Block, begin: Scalar, end: Scalar, oldest: Scalar, stop: Scalar,
    scale: Scalar,
    DIM: constexpr, WIDTH: constexpr, WINDOW: constexpr, CAUSAL: constexpr, KEYS: constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Keys that only some of the queries see."""
    for first in range(begin, end, KEYS):
        here = first + tl.arange(0, KEYS)
        stored = (here >= oldest) & (here < stop)
        k, v = load_keys(keys, values, pages, page_stride, head, first, stored, DIM, WIDTH, KEYS)
        visible = here[None, :] <= (own[:, None] if CAUSAL else stop - 1)
        if WINDOW is not None:
            visible &= here[None, :] > own[:, None] - WINDOW
        mixed, peak, total = absorb(mixed, peak, total, q, k, v, visible, scale)
    return mixed, peak, total


@triton.jit
def prefill(
    out: Pointer, keys: Pointer, values: Pointer, table: Pointer, page_stride: constexpr, table_stride: Scalar,
    sizes: Pointer, rows: Pointer, starts: Pointer, offsets: Pointer, scale: Scalar,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, WINDOW: constexpr, CAUSAL: constexpr,
    SEQUENCES: constexpr, ROWS: constexpr, KEYS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    query_head = tl.program_id(0)
    head = query_head // GROUP
    index = tl.arange(0, SEQUENCES)
    prompts = (index >= tl.load(sizes + 1)) & (index < tl.load(sizes))
    counts = tl.load(offsets + index + 1, mask=prompts, other=0) - tl.load(offsets + index, mask=prompts, other=0)
    ends = tl.cumsum(tl.cdiv(counts, ROWS), 0)  # in tiles
    wait_for_previous(PDL)

    # Last tiles first: they have the most keys.
    for turn in range(tl.program_id(1), tl.max(ends), tl.num_programs(1)):
        tile = tl.max(ends) - 1 - turn
        sequence = tl.sum((ends <= tile).to(tl.int32))
        skipped = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * ROWS
        first_token = tl.load(offsets + sequence) + skipped
        left = tl.load(offsets + sequence + 1) - first_token
        first_slot = tl.load(starts + sequence) + skipped
        last_slot = first_slot + tl.minimum(left, ROWS) - 1
        pages = table + tl.load(rows + sequence) * table_stride

        members, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
        own = first_slot + members
        origin = out + (first_token.to(tl.int64) * KV_HEADS * GROUP + query_head) * DIM
        places = members[:, None] * (KV_HEADS * GROUP * DIM) + dims
        inside = (members < left)[:, None] & (dims < DIM)
        q = tl.load(origin + places, mask=inside, other=0)
        mixed = tl.zeros([ROWS, WIDTH], tl.float32)
        peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)

        # Every query of the tile sees the keys from `clear` to `diagonal`.
        stop = last_slot + 1 if CAUSAL else first_slot + left
        diagonal = (first_slot + 1 if CAUSAL else stop) // KEYS * KEYS
        oldest, clear = 0, 0
        if WINDOW is not None:
            oldest = tl.maximum(first_slot - WINDOW + 1, 0)
            clear = tl.cdiv(tl.maximum(last_slot - WINDOW + 1, 0), KEYS) * KEYS
            diagonal = tl.maximum(diagonal, clear)
            mixed, peak, total = _edge(
                mixed, peak, total, q, keys, values, pages, page_stride, head, own,
                oldest // KEYS * KEYS, clear, oldest, stop, scale, DIM, WIDTH, WINDOW, CAUSAL, KEYS,
            )  # fmt: skip
        for first in range(clear, diagonal, KEYS):
            k, v = load_keys(keys, values, pages, page_stride, head, first, None, DIM, WIDTH, KEYS)
            mixed, peak, total = absorb(mixed, peak, total, q, k, v, None, scale)
        mixed, peak, total = _edge(
            mixed, peak, total, q, keys, values, pages, page_stride, head, own,
            diagonal, stop, oldest, stop, scale, DIM, WIDTH, WINDOW, CAUSAL, KEYS,
        )  # fmt: skip
        tl.store(origin + places, mixed / tl.maximum(total, 1e-30)[:, None], mask=inside)
