"""Attention for a ragged batch of prompt chunks. The result replaces the queries."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.ragged import find_tile, tile_ends
from plait.ops.cuda.rotate import for_keys
from plait.ops.cuda.softmax import LOWEST, absorb, drain, load_keys


@triton.jit
def _edge(
    mixed: Block, peak: Block, total: Block, q: Block, keys: Pointer, values: Pointer, pages: Pointer,
    page_stride: constexpr, head: Scalar, own: Block, begin: Scalar, end: Scalar, oldest: Scalar, stop: Scalar,
    scale: Scalar, part: Scalar,
    DIM: constexpr, WIDTH: constexpr, PART: constexpr, WINDOW: constexpr, CAP: constexpr,
    KEYS: constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Keys that only some of the queries see."""
    for first in range(begin, end, KEYS):
        here = first + tl.arange(0, KEYS)
        stored = (here >= oldest) & (here < stop)
        k, v = load_keys(keys, values, pages, page_stride, head, first, stored, part, DIM, WIDTH, PART, KEYS)
        visible = here[None, :] <= own[:, None]
        if WINDOW is not None:
            visible &= here[None, :] > own[:, None] - WINDOW
        mixed, peak, total = absorb(mixed, peak, total, q, k, v, visible, scale, CAP)
    return mixed, peak, total


@triton.jit
def prefill(
    out: Pointer, keys: Pointer, values: Pointer, scales: Pointer, table: Pointer, page_stride: constexpr,
    table_stride: Scalar, sizes: Pointer, rows: Pointer, starts: Pointer, offsets: Pointer, scale: Scalar,
    sinks: Pointer,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, WINDOW: constexpr,
    CAP: constexpr, SEQUENCES: constexpr, ROWS: constexpr, KEYS: constexpr, HEADS: constexpr, PART: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """A tile has several HEADS of fewer tokens, so that less of it is masked.

    A head too wide for the registers is done in several passes, each for PART columns of the result.
    """
    TOKENS: tl.constexpr = ROWS // HEADS
    let_next_start(PDL)
    query_head = tl.program_id(0) * HEADS
    head, ends = query_head // GROUP, tile_ends(sizes, offsets, SEQUENCES, TOKENS, True)
    k_scale = None if scales is None else tl.load(scales + head)
    v_scale = None if scales is None else tl.load(scales + KV_HEADS + head)
    wait_for_previous(PDL)

    # Last tiles first: they have the most keys.
    for turn in tl.range(tl.program_id(1), tl.max(ends), tl.num_programs(1), disable_licm=True):
        sequence, skipped, first_token, left = find_tile(ends, offsets, tl.max(ends) - 1 - turn, TOKENS)
        first_slot = tl.load(starts + sequence) + skipped
        last_slot = first_slot + tl.minimum(left, TOKENS) - 1
        pages = table + tl.load(rows + sequence) * table_stride

        members, heads, dims = tl.arange(0, ROWS) // HEADS, tl.arange(0, ROWS) % HEADS, tl.arange(0, WIDTH)[None, :]
        own = first_slot + members
        origin = out + (first_token.to(tl.int64) * KV_HEADS * GROUP + query_head) * DIM
        places, live = (members * (KV_HEADS * GROUP) + heads)[:, None] * DIM, (members < left)[:, None]
        q = for_keys(tl.load(origin + (places + dims), mask=live & (dims < DIM), other=0), k_scale)

        # Every query of the tile sees the keys from `clear` to `diagonal`.
        stop = last_slot + 1
        diagonal = (first_slot + 1) // KEYS * KEYS
        oldest, clear = 0, 0
        if WINDOW is not None:
            oldest = tl.maximum(first_slot - WINDOW + 1, 0)
            clear = tl.cdiv(tl.maximum(last_slot - WINDOW + 1, 0), KEYS) * KEYS
            diagonal = tl.maximum(diagonal, clear)
        for part in tl.static_range(0, WIDTH, PART):
            mixed = tl.zeros([ROWS, PART], tl.float32)
            peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
            if WINDOW is not None:
                mixed, peak, total = _edge(
                    mixed, peak, total, q, keys, values, pages, page_stride, head, own, oldest // KEYS * KEYS,
                    clear, oldest, stop, scale, part, DIM, WIDTH, PART, WINDOW, CAP, KEYS,
                )  # fmt: skip
            for first in range(clear, diagonal, KEYS):
                k, v = load_keys(keys, values, pages, page_stride, head, first, None, part, DIM, WIDTH, PART, KEYS)
                mixed, peak, total = absorb(mixed, peak, total, q, k, v, None, scale, CAP)
            mixed, peak, total = _edge(
                mixed, peak, total, q, keys, values, pages, page_stride, head, own,
                diagonal, stop, oldest, stop, scale, part, DIM, WIDTH, PART, WINDOW, CAP, KEYS,
            )  # fmt: skip
            if v_scale is not None:
                mixed *= v_scale
            if sinks is not None:
                mixed, peak, total = drain(mixed, peak, total, tl.load(sinks + query_head + heads))
            columns = part + tl.arange(0, PART)[None, :]
            mixed /= tl.maximum(total, 1e-30)[:, None]
            tl.store(origin + (places + columns), mixed, mask=live & (columns < DIM))
