"""The QK norm, the rotation and the write to the cache, for one token and one KV head."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.config import memory
from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous

PAGE = tl.constexpr(memory.PAGE)


@triton.jit
def turn_factors(
    rotary: Pointer, position: Scalar, norm: Pointer,
    DIM: constexpr, WIDTH: constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """What multiplies each element and what multiplies its partner, with the norm's weights folded in."""
    HALF: tl.constexpr = DIM // 2
    dims = tl.arange(0, WIDTH)[None, :]
    angles = rotary + position.to(tl.int64) * DIM + dims % HALF
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    sin = tl.where(dims < HALF, -sin, sin)
    if norm is not None:
        cos *= tl.load(norm + dims, mask=dims < DIM, other=0).to(tl.float32)
        sin *= tl.load(norm + (dims + HALF) % DIM).to(tl.float32)
    return cos, sin


@triton.jit
def _turn(
    heads: Block, mask: Block, cos: Block, sin: Block, norm: Pointer, eps: Scalar,
    DIM: constexpr, WIDTH: constexpr,
) -> Block:  # fmt: skip
    dims = tl.arange(0, WIDTH)[None, :]
    own = tl.load(heads + dims, mask=mask, other=0).to(tl.float32)
    partner = tl.load(heads + (dims + DIM // 2) % DIM, mask=mask, other=0).to(tl.float32)
    turned = own * cos + partner * sin
    if norm is not None:
        turned *= tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
    return turned.to(heads.dtype.element_ty)


@triton.jit
def project(
    qkv: Pointer, token: Scalar, head: Scalar, q_cos: Block, q_sin: Block, k_cos: Block, k_sin: Block, q_norm: Pointer,
    k_norm: Pointer, eps: Scalar,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, ROWS: constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """The head's queries [ROWS, WIDTH], key and value [1, WIDTH], padded with zeros."""
    dims, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]
    queries = qkv + token.to(tl.int64) * (GROUP + 2) * KV_HEADS * DIM
    key = queries + (GROUP * KV_HEADS + head) * DIM
    v = tl.load(key + KV_HEADS * DIM + dims, mask=dims < DIM, other=0)
    k = _turn(key, dims < DIM, k_cos, k_sin, k_norm, eps, DIM, WIDTH)
    mask = (members < GROUP) & (dims < DIM)
    q = _turn(queries + (head * GROUP + members) * DIM, mask, q_cos, q_sin, q_norm, eps, DIM, WIDTH)
    return q, k, v


@triton.jit
def address(page: Block, slot: Block, head: Scalar, page_stride: constexpr, DIM: constexpr) -> Block:
    return page.to(tl.int64) * page_stride + (head * PAGE + slot % PAGE) * DIM


@triton.jit
def rotate(
    qkv: Pointer, out: Pointer, keys: Pointer, values: Pointer, table: Pointer, page_stride: constexpr,
    table_stride: Scalar, rows: Pointer, positions: Pointer, slots: Pointer, rotary: Pointer, q_norm: Pointer,
    k_norm: Pointer, eps: Scalar,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, ROWS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    token = tl.program_id(0)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    page = tl.load(table + tl.load(rows + token) * table_stride + slot // PAGE)
    q_cos, q_sin = turn_factors(rotary, position, q_norm, DIM, WIDTH)
    k_cos, k_sin = turn_factors(rotary, position, k_norm, DIM, WIDTH)
    dims, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]
    wait_for_previous(PDL)
    for head in range(tl.program_id(1), KV_HEADS, tl.num_programs(1)):
        q, k, v = project(
            qkv, token, head, q_cos, q_sin, k_cos, k_sin, q_norm, k_norm, eps, KV_HEADS, GROUP, DIM, WIDTH, ROWS
        )
        target = address(page, slot, head, page_stride, DIM) + dims
        tl.store(keys + target, k, mask=dims < DIM)
        tl.store(values + target, v, mask=dims < DIM)
        heads = (token.to(tl.int64) * KV_HEADS + head) * GROUP + members
        tl.store(out + heads * DIM + dims, q, mask=(members < GROUP) & (dims < DIM))
