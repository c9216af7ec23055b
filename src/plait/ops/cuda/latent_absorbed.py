"""Attention to the latents themselves, for queries that have been taken down to them."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.decode import prefetch_keys, share_of_keys
from plait.ops.cuda.rotate import PAGE, for_keys, widened
from plait.ops.cuda.softmax import LOWEST


@triton.jit(do_not_specialize=["count"])
def per_head(
    x: Pointer, weight: Pointer, out: Pointer, count: Scalar, stride: constexpr, step: constexpr,
    head_stride: constexpr, output_stride: constexpr, input_stride: constexpr,
    OUTPUTS: constexpr, INPUTS: constexpr, ROWS: constexpr, TILE: constexpr, DEPTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Multiplies each head of `x` by its own matrix."""
    let_next_start(PDL)
    head, columns = tl.program_id(1), (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    rows = (tl.program_id(2) * ROWS + tl.arange(0, ROWS))[None, :].to(tl.int64)
    weights = weight + head * head_stride + columns * output_stride
    total = tl.zeros([TILE, ROWS], tl.float32)
    for begin in tl.static_range(0, INPUTS, DEPTH):
        inputs = begin + tl.arange(0, DEPTH)
        inside = inputs < INPUTS
        block = tl.load(weights + inputs[None, :] * input_stride, mask=inside[None, :] & (columns < OUTPUTS), other=0)
        if begin == 0:
            wait_for_previous(PDL)
        sources = x + rows * stride + head * step + inputs[:, None]
        total = tl.dot(block, tl.load(sources, inside[:, None] & (rows < count), 0), total, input_precision="ieee")
    tl.store(out + (rows * tl.num_programs(1) + head) * OUTPUTS + columns, total, (rows < count) & (columns < OUTPUTS))


@triton.jit
def _halves(origins: Block, live: Block, second: Block, DIM: constexpr, WIDTH: constexpr) -> tuple[Block, Block]:
    """The addresses of the first or the `second` half of each vector, and which of them exist."""
    dims = second[:, None] * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
    return origins + dims, live[:, None] if DIM == WIDTH else live[:, None] & (dims < DIM)


@triton.jit
def _for_both_halves(x: Block, ROWS: constexpr) -> Block:
    return x[:, None, :].broadcast_to(ROWS // 8, 2, 8).reshape(2 * ROWS)[:, None]


@triton.jit
def attend(
    q: Pointer, turned: Pointer, out: Pointer, totals: Pointer, latents: Pointer, scales: Pointer, table: Pointer,
    page_stride: constexpr, table_stride: Scalar, rows: Pointer, slots: Pointer, starts: Pointer, ancestors: Pointer,
    sizes: Pointer, scale: Scalar,
    HEADS: constexpr, RANK: constexpr, WIDTH: constexpr, ROTARY: constexpr, ROTARY_WIDTH: constexpr,
    PROMPTS: constexpr, DRAFTS: constexpr, ROWS: constexpr, KEYS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS heads of one token, and a split of its keys. A prompt's token gets zeros, unless PROMPTS.

    Hopper's fast products need 64 rows, and so many whole latents would not fit the registers. So each query and each
    key lies on two lines, a half on each, and a score is the sum of the two products of like halves. A query's lines
    are 8 apart and a key's are neighbours, which leaves that sum within one thread.
    """
    let_next_start(PDL)
    token, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    pages, decoding = table + tl.load(rows + token) * table_stride, token < tl.load(sizes + 2)
    own_scale = None if scales is None else tl.load(scales)
    stop = tl.load(slots + token) + 1
    begin, end = share_of_keys(0, stop if PROMPTS else tl.where(decoding, stop, 0), KEYS)
    if DRAFTS:
        start, seen = tl.where(decoding, tl.load(starts + token), stop), tl.load(ancestors + token)
    if begin < end:
        prefetch_keys(latents, latents + ROTARY, pages, page_stride, 0, begin, end - 1, RANK + ROTARY, WIDTH, KEYS, PDL)
    members = tl.program_id(0) * ROWS + tl.arange(0, ROWS // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    totals += (token.to(tl.int64) * HEADS + members) * splits + split
    wait_for_previous(PDL)
    if (begin >= end) & (split > 0):
        tl.store(totals, float("-inf"), mask=members < HEADS)
        return

    lines, key_lines = tl.arange(0, 2 * ROWS), tl.arange(0, 2 * KEYS)
    own, second = tl.program_id(0) * ROWS + lines // 16 * 8 + lines % 8, lines // 8 % 2
    heads, served, index = (token.to(tl.int64) * HEADS + own)[:, None], own < HEADS, key_lines // 2
    queries = for_keys(tl.load(*_halves(q + heads * RANK, served, second, RANK, WIDTH), 0), own_scale)
    rotary = for_keys(tl.load(*_halves(turned + heads * ROTARY, served, second, ROTARY, ROTARY_WIDTH), 0), own_scale)
    alike = tl.arange(0, 2)[None, :, None, None, None] == tl.arange(0, 2)[None, None, None, None, :]
    mixed, peak = tl.zeros([2 * ROWS, WIDTH // 2], tl.float32), tl.full([ROWS // 8, 8], LOWEST, tl.float32)
    total = tl.zeros([ROWS // 8, 8], tl.float32)
    for first in range(begin, end, KEYS):
        origins, stored = tl.zeros([2 * KEYS], tl.int64), index < end - first
        for page in tl.static_range(KEYS // PAGE):  # one by one, or each key's address would take its own registers
            origin = tl.load(pages + first // PAGE + page).to(tl.int64) * page_stride
            origins = tl.where(index // PAGE == page, origin, origins)
        origins = latents + origins[:, None] + (index % PAGE * (RANK + ROTARY))[:, None]
        past = widened(tl.load(*_halves(origins, stored, key_lines % 2, RANK, WIDTH), 0)).to(queries.dtype)
        keys = widened(tl.load(*_halves(origins + RANK, stored, key_lines % 2, ROTARY, ROTARY_WIDTH), 0)).to(past.dtype)
        products = tl.dot(queries, tl.trans(past), input_precision="ieee")
        products = tl.dot(rotary, tl.trans(keys), products, input_precision="ieee")
        scores = tl.sum(tl.sum(tl.where(alike, products.reshape(ROWS // 8, 2, 8, KEYS, 2), -0.0), 4), 1)
        here = (first + tl.arange(0, KEYS))[None, None, :]
        visible = here < end
        if DRAFTS:
            visible &= (here < start) | ((seen >> tl.minimum(tl.maximum(here - start, 0), 62) & 1) == 1)
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 2))
        weights, decay = tl.exp2(scores - new_peak[:, :, None]), tl.exp2(peak - new_peak)
        spread = tl.where(alike, weights[:, None, :, :, None], 0).reshape(2 * ROWS, 2 * KEYS).to(past.dtype)
        mixed = tl.dot(spread, past, mixed * _for_both_halves(decay, ROWS), input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 2)
    total = tl.maximum(total, 1e-30)
    if own_scale is not None:
        mixed *= own_scale
    targets, inside = _halves(out + (heads * splits + split) * RANK, served, second, RANK, WIDTH)
    tl.store(targets, mixed * _for_both_halves(1 / total, ROWS), mask=inside)
    tl.store(totals, peak + tl.log2(total), mask=members < HEADS)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: Pointer, totals: Pointer, out: Pointer, splits: Scalar,
    RANK: constexpr, TILE: constexpr, SPLITS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A latent is so wide that the parts of splits without keys are neither written nor read."""
    let_next_start(PDL)
    head, index, dims = tl.program_id(0), tl.arange(0, SPLITS), tl.program_id(1) * TILE + tl.arange(0, TILE)
    wait_for_previous(PDL)
    logs = tl.load(totals + head * splits + index, mask=index < splits, other=float("-inf"))
    written = (logs > float("-inf"))[:, None] & (dims < RANK)[None, :]
    mixed = tl.load(parts + (head * splits + index)[:, None] * RANK + dims[None, :], mask=written, other=0)
    weights = tl.exp2(logs - tl.max(logs))
    weights /= tl.sum(weights)
    tl.store(out + head * RANK + dims, tl.sum(mixed * weights[:, None], 0), mask=dims < RANK)
