"""The short convolution before a delta rule, with fixed taps or each token's own."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, card, ceil_div, let_next_start, power_of_two, wait_for_previous
from plait.ops.cuda.rowwise import activated
from plait.ops.types import Batch, States

_BLOCK = 512  # channels


def convolve(x: Tensor, taps: Tensor, batch: Batch, tails: States) -> Tensor:
    """A step of decodes is one kernel. In a prompt, several programs read a tail, so a second kernel replaces it."""
    (tokens, channels), layout, shape = x.shape, batch.layout, batch.shape
    out, blocks, at_once = x.new_empty(x.shape), ceil_div(channels, _BLOCK), 4 if shape.prompts else 1
    store = (x, x.stride(0), tails.buffer, tails.buffer.stride(0), tails.table, tails.table.stride(0))
    common = {"CHANNELS": channels, "TAIL": taps.shape[1] - 1, "BLOCK": _BLOCK, **card(x.device).launch}
    log = tails.log if shape.tentative else None
    _convolve[(ceil_div(tokens, at_once), blocks)](
        *store, taps, taps.stride(0) if len(taps) > 1 else 0, out, batch.places[0], batch.slots, batch.starts, tokens,
        log, 0 if log is None else log.stride(0), layout.sizes, batch.places[1], batch.ancestors,
        SHIFT=not (shape.prompts or shape.drafts), TOKENS=at_once, num_warps=4 if shape.prompts else 2, **common,
    )  # fmt: skip
    if shape.prompts or shape.certain:
        _keep_tail[(min(tokens, len(layout.rows)), blocks)](
            *store, layout.sizes, layout.rows, layout.offsets,
            TENTATIVE=shape.tentative, ROWS=power_of_two(taps.shape[1] - 1), **common,
        )  # fmt: skip
    return out


@triton.jit
def _highest_bit(bits: Block) -> Block:
    index = tl.zeros(bits.shape, tl.int64)
    for level in tl.static_range(6):
        index += tl.where(bits >> (index + (32 >> level)) > 0, 32 >> level, 0)
    return index


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x: Pointer, stride: constexpr, tails: Pointer, page_stride: constexpr, table: Pointer, table_stride: Scalar,
    taps: Pointer, taps_stride: constexpr, out: Pointer, rows: Pointer, slots: Pointer, starts: Pointer, count: Scalar,
    log: Pointer, log_stride: constexpr, sizes: Pointer, positions: Pointer, ancestors: Pointer,
    CHANNELS: constexpr, TAIL: constexpr, SHIFT: constexpr, TOKENS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    channels = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (token < count) & (channels < CHANNELS)
    row = tl.load(rows + token, mask=token < count, other=0)
    start = tl.load(starts + token, mask=row > 0, other=0)
    earlier = tl.load(positions + token, mask=row > 0, other=0) - start  # the tail holds the tokens before those
    tail = tails + tl.load(table + row * table_stride).to(tl.int64) * page_stride + channels
    kept = ()
    for tap in tl.static_range(TAIL):
        needed = inside & (row > 0) & (tap + earlier < TAIL)
        kept += (tl.load(tail + (tap + earlier) * CHANNELS, mask=needed, other=0),)  # type: ignore[assignment]
    others, logged = (), ()  # going back: the token of this pass, or else the node that an earlier pass has logged
    if log is not None:
        tentative, records = token < tl.load(sizes + 2), log + row.to(tl.int64) * log_stride + channels
        node = tl.load(slots + token, mask=row > 0, other=0) - start
        seen = tl.load(ancestors + token, mask=row > 0, other=1)
        for back in tl.static_range(TAIL + 1):
            above = _highest_bit(seen)
            seen &= ~(tl.full(seen.shape, 1, tl.int64) << above)
            other = token - tl.where(tentative, node - above, back)
            here = ~tentative | (tl.load(rows + other, mask=tentative & (other >= 0), other=0) == row)
            others += (other,)  # type: ignore[assignment]
            logged += (tl.where(here, -1, above),)  # type: ignore[assignment]
    wait_for_previous(PDL)
    total, inputs = tl.zeros([TOKENS, BLOCK], tl.float32), ()
    for tap in tl.static_range(TAIL + 1):
        back = TAIL - tap
        needed = inside & (back <= earlier)
        if log is None:
            value = tl.load(x + (token - back) * stride + channels, mask=needed, other=0)
        else:
            above = logged[TAIL - tap]
            value = tl.load(x + others[TAIL - tap] * stride + channels, mask=needed & (above < 0), other=0)
            value += tl.load(records + above * CHANNELS, mask=needed & (above >= 0), other=0)
        if tap < TAIL:
            value = tl.where(back <= earlier, value, kept[tap])
        weight = tl.load(taps + token * taps_stride + tap * CHANNELS + channels, mask=inside, other=0)
        total += weight.to(tl.float32) * value.to(tl.float32)
        inputs += (value,)  # type: ignore[assignment]
    tl.store(out + token * CHANNELS + channels, activated(total, "silu"), mask=inside)
    if log is not None:
        tl.store(records + node * CHANNELS, inputs[TAIL], mask=inside & tentative)
    if SHIFT:
        tl.debug_barrier()
        for tap in tl.static_range(TAIL):
            tl.store(tail + tap * CHANNELS, inputs[tap + 1], mask=inside & (row > 0))


@triton.jit
def _keep_tail(
    x: Pointer, stride: constexpr, tails: Pointer, page_stride: constexpr, table: Pointer, table_stride: Scalar,
    sizes: Pointer, rows: Pointer, offsets: Pointer,
    CHANNELS: constexpr, TAIL: constexpr, TENTATIVE: constexpr, ROWS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The new tail is the end of the old one followed by the step's tokens, however few those are."""
    let_next_start(PDL)
    sequence = tl.program_id(0) + (tl.load(sizes + 1) if TENTATIVE else 0)
    wait_for_previous(PDL)
    if sequence < tl.load(sizes):
        end = tl.load(offsets + sequence + 1).to(tl.int64)
        count = end - tl.load(offsets + sequence)
        index, channels = tl.arange(0, ROWS)[:, None], (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
        inside = (index < TAIL) & (channels < CHANNELS)
        page = tl.load(table + tl.load(rows + sequence) * table_stride)
        tail = tails + page.to(tl.int64) * page_stride + channels
        kept = tl.load(tail + (index + count) * CHANNELS, mask=inside & (index + count < TAIL), other=0)
        new = tl.load(x + (end - TAIL + index) * stride + channels, mask=inside & (index + count >= TAIL), other=0)
        tl.debug_barrier()
        tl.store(tail + index * CHANNELS, tl.where(index + count < TAIL, kept, new), mask=inside)
