"""One pass of the running softmax that both attention kernels keep. Scores are in base 2."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar
from plait.ops.cuda.rotate import PAGE

LOWEST = tl.constexpr(-1e30)  # a finite first maximum, so that a pass with no visible key gives zeros and not NaN


@triton.jit
def load_keys(
    keys: Pointer, values: Pointer, pages: Pointer, page_stride: constexpr, head: Scalar, first: Scalar, stored: Block,
    DIM: constexpr, WIDTH: constexpr, KEYS: constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """K and V from a page's first slot on. Where `stored` is false, nothing is read: free memory may hold NaN."""
    dims, index = tl.arange(0, WIDTH)[None, :], tl.arange(0, KEYS)
    entries = pages + first // PAGE + index // PAGE
    if stored is None:
        page, mask = tl.load(entries), dims < DIM
    else:
        page, mask = tl.load(entries, mask=stored, other=0), stored[:, None] & (dims < DIM)
    origins = (page.to(tl.int64) * page_stride + head * PAGE * DIM)[:, None]
    within = (index % PAGE * DIM)[:, None] + dims  # apart from the origins, it stays in 32 bits and spares registers
    return tl.load(keys + origins + within, mask=mask, other=0), tl.load(values + origins + within, mask=mask, other=0)


@triton.jit
def absorb(
    mixed: Block, peak: Block, total: Block, q: Block, k: Block, v: Block, visible: Block, scale: Scalar,
) -> tuple[Block, Block, Block]:  # fmt: skip
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return mixed, new_peak, total * decay + tl.sum(weights, 1)
