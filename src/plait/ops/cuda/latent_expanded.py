"""Attention of prompt chunks to keys and values that are made from their sequences' latents.

Those sequences' keys are counted end to end. A pass expands `span` of them, from `low` on, and attends to those.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.ragged import find_tile, tile_ends
from plait.ops.cuda.rotate import PAGE, widened
from plait.ops.cuda.softmax import LOWEST, weigh


@triton.jit
def _key_ends(sizes: Pointer, starts: Pointer, offsets: Pointer, SEQUENCES: constexpr) -> Block:
    index = tl.arange(0, SEQUENCES)
    prompt = (index >= tl.load(sizes + 1)) & (index < tl.load(sizes))
    counts = tl.load(offsets + index + 1, mask=prompt, other=0) - tl.load(offsets + index, mask=prompt, other=0)
    return tl.cumsum(tl.load(starts + index, mask=prompt, other=0) + counts, 0)


@triton.jit
def _block(origins: Block, live: Block, DIM: constexpr, WIDTH: constexpr) -> Block:
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(origins[:, None] + dims, dims < DIM if live is None else live[:, None] & (dims < DIM), 0)


@triton.jit(do_not_specialize=["low", "span"])
def collect(
    dense: Pointer, latents: Pointer, scales: Pointer, table: Pointer, page_stride: constexpr, table_stride: Scalar,
    sizes: Pointer, rows: Pointer, starts: Pointer, offsets: Pointer, low: Scalar, span: Scalar,
    DIM: constexpr, WIDTH: constexpr, SEQUENCES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Copies the pass's latents out of their pages."""
    let_next_start(PDL)
    ends, dims = _key_ends(sizes, starts, offsets, SEQUENCES), tl.arange(0, WIDTH)[None, :]
    stop = tl.minimum(tl.max(ends), low + span)
    wait_for_previous(PDL)
    for first in range(low + tl.program_id(0) * PAGE, stop, tl.num_programs(0) * PAGE):
        keys = first + tl.arange(0, PAGE)
        past, live = ends[None, :] <= keys[:, None], keys < stop
        row = tl.load(rows + tl.sum(past.to(tl.int32), 1), mask=live, other=0)
        slot = keys - tl.max(tl.where(past, ends[None, :], 0), 1)
        page = tl.load(table + row * table_stride + slot // PAGE, mask=live, other=0)
        copied = _block(latents + page.to(tl.int64) * page_stride + slot % PAGE * DIM, live, DIM, WIDTH)
        if scales is not None:
            copied = widened(copied).to(tl.float32) * tl.load(scales)
        tl.store(dense + (keys - low)[:, None] * DIM + dims, copied, mask=live[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["low", "span"])
def expand(
    dense: Pointer, up: Pointer, out: Pointer, sizes: Pointer, starts: Pointer, offsets: Pointer, low: Scalar,
    span: Scalar,
    RANK: constexpr, DIM: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, SEQUENCES: constexpr, ROWS: constexpr,
    DEPTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """`out` is [heads, span, a key and a value]. Not cuBLAS, since only the device knows how many are live."""
    let_next_start(PDL)
    head, columns = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    count = tl.minimum(tl.max(_key_ends(sizes, starts, offsets, SEQUENCES)) - low, span)
    weights = up + (head * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)) * RANK
    out += head.to(tl.int64) * span * OUTPUTS
    wait_for_previous(PDL)
    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        keys, total = (first + tl.arange(0, ROWS))[:, None], tl.zeros([ROWS, WIDTH], tl.float32)
        for begin in range(0, RANK, DEPTH):
            inputs = begin + tl.arange(0, DEPTH)
            inside = inputs < RANK
            block = tl.load(dense + tl.minimum(keys, count - 1) * DIM + inputs[None, :], inside[None, :], 0)
            total = tl.dot(block, tl.load(weights + inputs[:, None], inside[:, None], 0), total, input_precision="ieee")
        tl.store(out + keys * OUTPUTS + columns, total, mask=(keys < count) & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["low", "span"])
def attend(
    q: Pointer, stride: constexpr, turned: Pointer, dense: Pointer, made: Pointer, out: Pointer, totals: Pointer,
    sizes: Pointer, starts: Pointer, offsets: Pointer, low: Scalar, span: Scalar, scale: Scalar,
    HEADS: constexpr, RANK: constexpr, PLAIN: constexpr, PLAIN_WIDTH: constexpr, ROTARY: constexpr,
    ROTARY_WIDTH: constexpr, VALUE: constexpr, VALUE_WIDTH: constexpr, SEQUENCES: constexpr, ROWS: constexpr,
    KEYS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """`out` and `totals` carry the softmax from one pass to the next."""
    let_next_start(PDL)
    head, members, index = tl.program_id(1), tl.arange(0, ROWS), tl.arange(0, KEYS)
    ends, key_ends = tile_ends(sizes, offsets, SEQUENCES, ROWS, True), _key_ends(sizes, starts, offsets, SEQUENCES)
    made += head.to(tl.int64) * span * (PLAIN + VALUE)
    wait_for_previous(PDL)

    # Last tiles first: they have the most keys.
    for turn in range(tl.program_id(0), tl.max(ends), tl.num_programs(0)):
        sequence, skipped, first_token, left = find_tile(ends, offsets, tl.max(ends) - 1 - turn, ROWS)
        origin = tl.max(tl.where(tl.arange(0, SEQUENCES) < sequence, key_ends, 0)) - low  # of its sequence in the pass
        own = origin + tl.load(starts + sequence) + skipped  # the first query's key
        begin, stop = tl.maximum(origin, 0), tl.minimum(own + tl.minimum(left, ROWS), span)
        if begin < stop:
            tokens, live = (first_token + members).to(tl.int64), members < left
            heads, carried = tokens * HEADS + head, members < tl.where(origin < 0, left, 0)
            plain = _block(q + tokens * stride + head * (PLAIN + ROTARY), live, PLAIN, PLAIN_WIDTH)
            rotary = _block(turned + heads * ROTARY, live, ROTARY, ROTARY_WIDTH)
            mixed = _block(out + heads * VALUE, carried, VALUE, VALUE_WIDTH).to(tl.float32)
            peak, total = tl.load(totals + heads, mask=carried, other=LOWEST), carried.to(tl.float32)
            diagonal = begin + tl.maximum(tl.minimum(own + 1, stop) - begin, 0) // KEYS * KEYS
            for edge in tl.static_range(2):  # the keys that every query sees, and then the others
                for first in range(diagonal if edge else begin, stop if edge else diagonal, KEYS):
                    here = first + index
                    stored = here < stop if edge else None
                    keys = _block(made + here * (PLAIN + VALUE), stored, PLAIN, PLAIN_WIDTH)
                    scores = tl.dot(plain, tl.trans(keys), input_precision="ieee")
                    keys = _block(dense + here * (RANK + ROTARY) + RANK, stored, ROTARY, ROTARY_WIDTH)
                    scores = tl.dot(rotary, tl.trans(keys), scores, input_precision="ieee")
                    values = _block(made + here * (PLAIN + VALUE) + PLAIN, stored, VALUE, VALUE_WIDTH)
                    visible = here[None, :] <= tl.minimum(own + members, stop - 1)[:, None] if edge else None
                    mixed, peak, total = weigh(mixed, peak, total, scores, values, visible, scale)
            dims, total = tl.arange(0, VALUE_WIDTH)[None, :], tl.maximum(total, 1e-30)
            tl.store(out + heads[:, None] * VALUE + dims, mixed / total[:, None], mask=live[:, None] & (dims < VALUE))
            tl.store(totals + heads, peak + tl.log2(total), mask=live)
