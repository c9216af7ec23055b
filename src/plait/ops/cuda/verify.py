"""Attention for decode rows of several tokens. A program takes some tokens of one row, which read the keys once."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.decode import prefetch_keys, share_of_keys, store_mixed
from plait.ops.cuda.ragged import find_tile, tile_ends
from plait.ops.cuda.rotate import for_keys, turn, turn_factors
from plait.ops.cuda.softmax import LOWEST, absorb, load_keys


@triton.jit(do_not_specialize=["count"])
def verify(
    q: Pointer, stride: constexpr, q_step: constexpr, out: Pointer, keys: Pointer, values: Pointer, scales: Pointer,
    table: Pointer, page_stride: constexpr, table_stride: Scalar, rows: Pointer, positions: Pointer, slots: Pointer,
    rotary: Pointer, q_norm: Pointer, eps: Scalar, parts: Pointer, totals: Pointer, sizes: Pointer, offsets: Pointer,
    starts: Pointer, ancestors: Pointer, count: Scalar, scale: Scalar, sinks: Pointer,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, PAIRS: constexpr, REACH: constexpr,
    WINDOW: constexpr, CAP: constexpr, FUSED: constexpr, SEQUENCES: constexpr, ROWS: constexpr, KEYS: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """If FUSED, it rotates the queries itself. Otherwise they are ready in `out`. It never stores K or V."""
    TOKENS: tl.constexpr = ROWS // GROUP
    let_next_start(PDL)
    head, members, dims = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    ends = tile_ends(sizes, offsets, SEQUENCES, TOKENS, False)
    k_scale = None if scales is None else tl.load(scales + head)
    v_scale = None if scales is None else tl.load(scales + KV_HEADS + head)
    for tile in range(tl.program_id(1), tl.max(ends), tl.num_programs(1)):
        _, _, token, left = find_tile(ends, offsets, tile, TOKENS)
        served = members // GROUP < tl.minimum(left, TOKENS)
        tokens, inside = token + tl.where(served, members // GROUP, 0), served[:, None] & (dims < DIM)
        pages, start = table + tl.load(rows + token) * table_stride, tl.load(starts + token)
        position, seen = tl.load(positions + tokens)[:, None], tl.load(ancestors + tokens)[:, None]
        slot, oldest = tl.load(slots + token + tl.minimum(left, TOKENS) - 1), 0
        if WINDOW is not None:
            oldest = tl.maximum(tl.min(position) - WINDOW + 1, 0)
            for behind in range(start, tl.max(position) - WINDOW + 1):  # ancestors behind the window
                seen = tl.where(behind <= position - WINDOW, seen & (seen - 1), seen)
        begin, end = share_of_keys(oldest, slot + 1, KEYS)
        if parts is not None:
            prefetch_keys(keys, values, pages, page_stride, head, begin, slot, DIM, WIDTH, KEYS, PDL)

        heads = (tokens.to(tl.int64) * KV_HEADS + head) * GROUP + members % GROUP
        if FUSED:
            cos, sin = turn_factors(rotary, position, q_norm, DIM, WIDTH, PAIRS, REACH)
            sources = q + tokens.to(tl.int64) * stride + (head * GROUP + members % GROUP) * q_step
            wait_for_previous(PDL)
            queries = turn(sources[:, None], inside, cos, sin, q_norm, eps, DIM, WIDTH, REACH)
        else:
            wait_for_previous(PDL)
            queries = tl.load(out + heads[:, None] * DIM + dims, mask=inside, other=0)

        queries, mixed = for_keys(queries, k_scale), tl.zeros([ROWS, WIDTH], tl.float32)
        peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(begin, end, KEYS):
            here = first + tl.arange(0, KEYS)
            stored, nodes = (here >= oldest) & (here < end), (here - start)[None, :]
            visible = stored[None, :] & ((nodes < 0) | ((seen >> tl.minimum(tl.maximum(nodes, 0), 62) & 1) == 1))
            if WINDOW is not None:
                visible &= here[None, :] > position - WINDOW
            k, v = load_keys(keys, values, pages, page_stride, head, first, stored, 0, DIM, WIDTH, WIDTH, KEYS)
            mixed, peak, total = absorb(mixed, peak, total, queries, k, v, visible, scale, CAP)
        store_mixed(out, parts, totals, heads, served, mixed, peak, total, sinks, v_scale, KV_HEADS * GROUP, DIM, WIDTH)

    wait_for_previous(PDL)
    if FUSED:  # nothing else writes the padding's results
        for padding in range(tl.load(sizes + 2) + tl.program_id(1), count, tl.num_programs(1)):
            own = (tl.cast(padding, tl.int64) * KV_HEADS + head) * GROUP + members[:, None]
            tl.store(out + own * DIM + dims, 0, mask=(members[:, None] < GROUP) & (dims < DIM))
