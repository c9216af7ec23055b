"""Attention for decode rows of one token. Several programs may split one sequence's keys."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, prefetch, wait_for_previous
from plait.ops.cuda.rotate import PAGE, address, for_keys, load_value, narrowed, turn, turn_factors, widened
from plait.ops.cuda.rowwise import capped
from plait.ops.cuda.softmax import LOWEST, absorb, drain, load_keys


@triton.jit
def share_of_keys(oldest: Scalar, stop: Scalar, KEYS: constexpr) -> tuple[Scalar, Scalar]:
    """The slots of this program's split, from the start of a page."""
    base = oldest // PAGE * PAGE
    share = tl.cdiv(tl.cdiv(stop - base, tl.num_programs(2)), KEYS) * KEYS
    begin = base + tl.program_id(2) * share
    return begin, tl.minimum(begin + share, stop)


@triton.jit
def prefetch_keys(
    keys: Pointer, values: Pointer, pages: Pointer, page_stride: constexpr, head: Scalar, begin: Scalar, last: Scalar,
    DIM: constexpr, WIDTH: constexpr, KEYS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    ahead = tl.minimum(begin + tl.arange(0, KEYS), last)
    lines = address(tl.load(pages + ahead // PAGE), ahead, head, page_stride, DIM)[:, None]
    lines += tl.minimum(tl.arange(0, (WIDTH + 63) // 64) * 64, DIM - 1)[None, :]
    prefetch(keys + lines, PDL)
    prefetch(values + lines, PDL)


@triton.jit
def store_mixed(
    out: Pointer, parts: Pointer, totals: Pointer, heads: Block, served: Block, mixed: Block, peak: Block, total: Block,
    sinks: Pointer, v_scale: Scalar, HEADS: constexpr, DIM: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """The result, or this split's part of it."""
    if v_scale is not None:
        mixed *= v_scale
    if sinks is not None:
        own_sinks = tl.where(tl.program_id(2) == 0, tl.load(sinks + heads % HEADS), float("-inf"))
        mixed, peak, total = drain(mixed, peak, total, own_sinks)
    dims, total = tl.arange(0, WIDTH)[None, :], tl.maximum(total, 1e-30)
    mixed, inside = mixed / total[:, None], served[:, None] & (dims < DIM)
    if parts is None:
        tl.store(out + heads[:, None] * DIM + dims, mixed, mask=inside)
    else:
        own = heads * tl.num_programs(2) + tl.program_id(2)
        tl.store(parts + own[:, None] * DIM + dims, mixed, mask=inside)
        tl.store(totals + own, peak + tl.log2(total), mask=served)


@triton.jit
def decode(
    q: Pointer, k: Pointer, v: Pointer, stride: constexpr, q_step: constexpr, out: Pointer, keys: Pointer,
    values: Pointer, scales: Pointer, table: Pointer, page_stride: constexpr, table_stride: Scalar, rows: Pointer,
    positions: Pointer, slots: Pointer, rotary: Pointer, q_norm: Pointer, k_norm: Pointer, eps: Scalar, parts: Pointer,
    totals: Pointer, sizes: Pointer, scale: Scalar, sinks: Pointer,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, PAIRS: constexpr, REACH: constexpr,
    V_NORM: constexpr, WINDOW: constexpr, CAP: constexpr, FUSED: constexpr, ROWS: constexpr, KEYS: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """If FUSED, it rotates the queries and stores K and V, if given. Otherwise the queries are ready in `out`."""
    STORES: tl.constexpr = FUSED and k is not None
    let_next_start(PDL)
    head, token, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if not FUSED:  # noqa: SIM102 (the outer test is decided when compiling)
        if token >= tl.load(sizes + 2):
            wait_for_previous(PDL)
            return
    pages = table + tl.load(rows + token) * table_stride
    slot, position = tl.load(slots + token), tl.load(positions + token)
    k_scale = None if scales is None else tl.load(scales + head)
    v_scale = None if scales is None else tl.load(scales + KV_HEADS + head)
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    begin, end = share_of_keys(oldest, slot + (0 if STORES else 1), KEYS)
    prefetch_keys(keys, values, pages, page_stride, head, begin, slot, DIM, WIDTH, KEYS, PDL)

    dims, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)
    heads = (token.to(tl.int64) * KV_HEADS + head) * GROUP + members
    inside = (members < GROUP)[:, None] & (dims < DIM)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if FUSED:
        q_cos, q_sin = turn_factors(rotary, position, q_norm, DIM, WIDTH, PAIRS, REACH)
        if STORES:
            target = address(tl.load(pages + slot // PAGE), slot, head, page_stride, DIM) + dims
            k_cos, k_sin = turn_factors(rotary, position, k_norm, DIM, WIDTH, PAIRS, REACH)
        origin = token.to(tl.int64) * stride
        wait_for_previous(PDL)
        if STORES:
            own_v = narrowed(load_value(v + origin + head * DIM, eps, DIM, WIDTH, V_NORM), v_scale)
            own_k = turn(k + origin + head * DIM, dims < DIM, k_cos, k_sin, k_norm, eps, DIM, WIDTH, REACH)
            own_k = narrowed(own_k, k_scale)
        sources = q + origin + (head * GROUP + members[:, None]) * q_step
        queries = for_keys(turn(sources, inside, q_cos, q_sin, q_norm, eps, DIM, WIDTH, REACH), k_scale)
        if STORES:  # noqa: SIM102 (the outer test is decided when compiling)
            if split == splits - 1:  # the split with the fewest keys also takes the token's own
                tl.store(keys + target, own_k, mask=dims < DIM)
                tl.store(values + target, own_v, mask=dims < DIM)
                peak = tl.sum(queries.to(tl.float32) * widened(own_k).to(tl.float32), 1)
                if CAP is not None:
                    peak = capped(peak, CAP)
                peak *= scale
                mixed += widened(own_v).to(tl.float32)
                total += 1
    else:
        wait_for_previous(PDL)
        queries = for_keys(tl.load(out + heads[:, None] * DIM + dims, mask=inside, other=0), k_scale)

    for first in range(begin, end, KEYS):
        here = first + tl.arange(0, KEYS)
        visible = (here >= oldest) & (here < end)
        past_k, past_v = load_keys(keys, values, pages, page_stride, head, first, visible, 0, DIM, WIDTH, WIDTH, KEYS)
        mixed, peak, total = absorb(mixed, peak, total, queries, past_k, past_v, visible[None, :], scale, CAP)
    served = members < GROUP
    store_mixed(out, parts, totals, heads, served, mixed, peak, total, sinks, v_scale, KV_HEADS * GROUP, DIM, WIDTH)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: Pointer, totals: Pointer, out: Pointer, sizes: Pointer, splits: Scalar,
    DIM: constexpr, TILE: constexpr, SPLITS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    token = tl.program_id(1)
    head = token * tl.num_programs(0) + tl.program_id(0)
    index, dims = tl.arange(0, SPLITS), tl.program_id(2) * TILE + tl.arange(0, TILE)
    wait_for_previous(PDL)
    if sizes is not None:  # noqa: SIM102 (the outer test is decided when compiling)
        if token >= tl.load(sizes + 2):
            return
    inside = (index < splits)[:, None] & (dims < DIM)[None, :]
    mixed = tl.load(parts + (head * splits + index)[:, None] * DIM + dims[None, :], mask=inside, other=0)
    logs = tl.load(totals + head * splits + index, mask=index < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), mask=dims < DIM)
