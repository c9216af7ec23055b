"""The QK norm, the rotation and the write to the cache, for one token and one KV head."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.config import memory
from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.codes import from_fp8, to_fp8

PAGE = tl.constexpr(memory.PAGE)


@triton.jit
def turn_factors(
    rotary: Pointer, position: Scalar, norm: Pointer,
    DIM: constexpr, WIDTH: constexpr, PAIRS: constexpr, REACH: constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """What multiplies each element and what multiplies its partner, with the norm's weights folded in."""
    dims = tl.arange(0, WIDTH)[None, :]
    angles = rotary + position.to(tl.int64) * (2 * PAIRS) + dims % REACH
    turns = (dims < 2 * REACH) & (dims % REACH < PAIRS)
    cos, sin = tl.load(angles, mask=turns, other=1), tl.load(angles + PAIRS, mask=turns, other=0)
    sin = tl.where(dims < REACH, -sin, sin)
    if norm is not None:
        cos *= tl.load(norm + dims, mask=dims < DIM, other=0).to(tl.float32)
        sin *= tl.load(norm + (dims + REACH) % (2 * REACH)).to(tl.float32)
    return cos, sin


@triton.jit
def turn(
    heads: Block, mask: Block, cos: Block, sin: Block, norm: Pointer, eps: Scalar,
    DIM: constexpr, WIDTH: constexpr, REACH: constexpr,
) -> Block:  # fmt: skip
    """The heads that begin at these addresses, normed, rotated and padded with zeros."""
    dims = tl.arange(0, WIDTH)[None, :]
    own = tl.load(heads + dims, mask=mask, other=0).to(tl.float32)
    partner = tl.load(heads + (dims + REACH) % (2 * REACH), mask=mask, other=0).to(tl.float32)
    turned = own * cos + partner * sin
    if norm is not None:
        turned *= tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
    return turned.to(heads.dtype.element_ty)


@triton.jit
def load_value(head: Pointer, eps: Scalar, DIM: constexpr, WIDTH: constexpr, NORM: constexpr) -> Block:
    dims = tl.arange(0, WIDTH)[None, :]
    value = tl.load(head + dims, mask=dims < DIM, other=0)
    if NORM:
        wide = value.to(tl.float32)
        value = (wide * tl.rsqrt(tl.sum(wide * wide, 1) / DIM + eps)[:, None]).to(value.dtype)
    return value


@triton.jit
def narrowed(x: Block, scale: Scalar) -> Block:
    if scale is not None:
        x = to_fp8(x.to(tl.float32) * (1 / scale))
    return x


@triton.jit
def widened(x: Block) -> Block:
    """What a cache holds, as numbers that still lack their scale."""
    if x.dtype == tl.uint8:
        x = from_fp8(x)
    return x


@triton.jit
def for_keys(queries: Block, scale: Scalar) -> Block:
    """The queries take over the keys' scale, and unless they are float32, the type that keys are widened to."""
    if scale is not None:
        queries = (queries.to(tl.float32) * scale).to(tl.float32 if queries.dtype == tl.float32 else tl.float16)
    return queries


@triton.jit
def address(page: Block, slot: Block, head: Scalar, page_stride: constexpr, DIM: constexpr) -> Block:
    return page.to(tl.int64) * page_stride + (head * PAGE + slot % PAGE) * DIM


@triton.jit
def rotate(
    q: Pointer, k: Pointer, v: Pointer, stride: constexpr, q_step: constexpr, out: Pointer, keys: Pointer,
    values: Pointer, scales: Pointer, table: Pointer, page_stride: constexpr, table_stride: Scalar, rows: Pointer,
    positions: Pointer, slots: Pointer, rotary: Pointer, q_norm: Pointer, k_norm: Pointer, eps: Scalar,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, PAIRS: constexpr, REACH: constexpr,
    V_NORM: constexpr, ROWS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    page = tl.load(table + tl.load(rows + token) * table_stride + slot // PAGE)
    q_cos, q_sin = turn_factors(rotary, position, q_norm, DIM, WIDTH, PAIRS, REACH)
    k_cos, k_sin = turn_factors(rotary, position, k_norm, DIM, WIDTH, PAIRS, REACH)
    dims, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]
    inside = (members < GROUP) & (dims < DIM)
    wait_for_previous(PDL)
    for head in range(tl.program_id(1), KV_HEADS, tl.num_programs(1)):
        heads, own = head * GROUP + members, token * stride + head * DIM
        queries = turn(q + token * stride + heads * q_step, inside, q_cos, q_sin, q_norm, eps, DIM, WIDTH, REACH)
        if k is not None:
            value = load_value(v + own, eps, DIM, WIDTH, V_NORM)
            key = turn(k + own, dims < DIM, k_cos, k_sin, k_norm, eps, DIM, WIDTH, REACH)
            target = address(page, slot, head, page_stride, DIM) + dims
            k_scale = None if scales is None else tl.load(scales + head)
            v_scale = None if scales is None else tl.load(scales + KV_HEADS + head)
            tl.store(keys + target, narrowed(key, k_scale), mask=dims < DIM)
            tl.store(values + target, narrowed(value, v_scale), mask=dims < DIM)
        tl.store(out + (token * KV_HEADS * GROUP + heads) * DIM + dims, queries, mask=inside)
