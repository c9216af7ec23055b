"""One pass of the running softmax that the attention kernels keep. Scores are in base 2."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar
from plait.ops.cuda.rotate import PAGE, widened
from plait.ops.cuda.rowwise import capped

LOWEST = tl.constexpr(-1e30)  # a finite first maximum, so that a pass with no visible key gives zeros and not NaN


@triton.jit
def load_keys(
    keys: Pointer, values: Pointer, pages: Pointer, page_stride: constexpr, head: Scalar, first: Scalar, stored: Block,
    part: Scalar, DIM: constexpr, WIDTH: constexpr, PART: constexpr, KEYS: constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """K, and PART columns of V from `part` on, from a page's first slot on.

    Where `stored` is false, nothing is read: free memory may hold NaN.
    """
    dims, columns, index = tl.arange(0, WIDTH)[None, :], part + tl.arange(0, PART)[None, :], tl.arange(0, KEYS)
    entries = pages + first // PAGE + index // PAGE
    if stored is None:
        page, k_mask, v_mask = tl.load(entries), dims < DIM, columns < DIM
    else:
        page = tl.load(entries, mask=stored, other=0)
        k_mask, v_mask = stored[:, None] & (dims < DIM), stored[:, None] & (columns < DIM)
    origins = (page.to(tl.int64) * page_stride + head * PAGE * DIM)[:, None]
    within = (index % PAGE * DIM)[:, None]  # apart from the origins, it stays in 32 bits and spares registers
    k = tl.load(keys + origins + (within + dims), mask=k_mask, other=0)
    return widened(k), widened(tl.load(values + origins + (within + columns), mask=v_mask, other=0))


@triton.jit
def absorb(
    mixed: Block, peak: Block, total: Block, q: Block, k: Block, v: Block, visible: Block, scale: Scalar,
    CAP: constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """CAP limits the scores before `scale`."""
    scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
    if CAP is not None:
        scores = capped(scores, CAP)
    mixed, peak, total = weigh(mixed, peak, total, scores, v.to(q.dtype), visible, scale)
    return mixed, peak, total


@triton.jit
def weigh(
    mixed: Block, peak: Block, total: Block, scores: Block, v: Block, visible: Block, scale: Scalar
) -> tuple[Block, Block, Block]:
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return mixed, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def drain(mixed: Block, peak: Block, total: Block, sinks: Block) -> tuple[Block, Block, Block]:
    """Takes in a key without a value for each query. Their scores are in base e."""
    sinks *= 1.4426950408889634
    new_peak = tl.maximum(peak, sinks)
    decay = tl.exp2(peak - new_peak)
    return mixed * decay[:, None], new_peak, total * decay + tl.exp2(sinks - new_peak)
