"""Attention for the tokens of decode and verify rows. Several programs may split one sequence's keys."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Pointer, Scalar, let_next_start, prefetch, wait_for_previous
from plait.ops.cuda.rotate import PAGE, address, load_value, turn, turn_factors
from plait.ops.cuda.rowwise import capped
from plait.ops.cuda.softmax import LOWEST, absorb, load_keys


@triton.jit
def decode(
    q: Pointer, k: Pointer, v: Pointer, stride: constexpr, q_step: constexpr, out: Pointer, keys: Pointer,
    values: Pointer, table: Pointer, page_stride: constexpr, table_stride: Scalar, rows: Pointer, positions: Pointer,
    slots: Pointer, rotary: Pointer, q_norm: Pointer, k_norm: Pointer, eps: Scalar, parts: Pointer, totals: Pointer,
    sizes: Pointer, starts: Pointer, ancestors: Pointer, scale: Scalar,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr, PAIRS: constexpr, REACH: constexpr,
    V_NORM: constexpr, WINDOW: constexpr, CAP: constexpr, FUSED: constexpr, TREE: constexpr, ROWS: constexpr,
    KEYS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """If FUSED, it rotates the queries and stores K and V, if given. Otherwise the queries are ready in `out`.

    In a TREE step, the program of one token also serves as many of its row's next as fit into ROWS, so that they read
    the keys once. Their own programs end at once.
    """
    STORES: tl.constexpr = FUSED and k is not None
    let_next_start(PDL)
    head, token, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if not FUSED:  # noqa: SIM102 (the outer test is decided when compiling)
        if token >= tl.load(sizes + 2):
            wait_for_previous(PDL)
            return
    row, slot, position = tl.load(rows + token), tl.load(slots + token), tl.load(positions + token)
    pages, members, oldest = table + row * table_stride, tl.arange(0, ROWS), 0
    if WINDOW is not None:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    tokens, served, own_heads = token, members < GROUP, members
    if TREE:
        start = tl.load(starts + token)
        skipped = (slot - start) % (ROWS // GROUP)
        if (skipped > 0) & (tl.load(rows + token - 1, mask=token > 0, other=0) == row):
            wait_for_previous(PDL)
            return
        tokens, own_heads = token + members // GROUP, members % GROUP
        fits = (skipped + members // GROUP < ROWS // GROUP) & (tokens < tl.load(sizes + 2))
        served |= tl.load(rows + tokens, mask=fits, other=-1) == row
        tokens = tl.where(served, tokens, token)
        slot, position = tl.max(tl.load(slots + tokens)), tl.load(positions + tokens)[:, None]
        seen = tl.load(ancestors + tokens)[:, None]
        if WINDOW is not None:
            for behind in range(start, tl.max(position) - WINDOW + 1):  # ancestors behind the window
                seen = tl.where(behind <= position - WINDOW, seen & (seen - 1), seen)
    base, stop = oldest // PAGE * PAGE, slot + (0 if STORES else 1)
    share = tl.cdiv(tl.cdiv(stop - base, splits), KEYS) * KEYS
    begin = base + split * share
    end = tl.minimum(begin + share, stop)
    if parts is not None:  # few programs, so latency counts
        ahead = tl.minimum(begin + tl.arange(0, KEYS), slot)
        lines = address(tl.load(pages + ahead // PAGE), ahead, head, page_stride, DIM)[:, None]
        lines += tl.minimum(tl.arange(0, (WIDTH + 63) // 64) * 64, DIM - 1)[None, :]
        prefetch(keys + lines, PDL)
        prefetch(values + lines, PDL)

    dims = tl.arange(0, WIDTH)[None, :]
    heads = (tokens.to(tl.int64) * KV_HEADS + head) * GROUP + own_heads
    inside = served[:, None] & (dims < DIM)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if FUSED:
        q_cos, q_sin = turn_factors(rotary, position, q_norm, DIM, WIDTH, PAIRS, REACH)
        if STORES:
            target = address(tl.load(pages + slot // PAGE), slot, head, page_stride, DIM) + dims
            k_cos, k_sin = turn_factors(rotary, position, k_norm, DIM, WIDTH, PAIRS, REACH)
        origin = tokens.to(tl.int64) * stride
        wait_for_previous(PDL)
        if STORES:
            own_v = load_value(v + origin + head * DIM, eps, DIM, WIDTH, V_NORM)
            own_k = turn(k + origin + head * DIM, dims < DIM, k_cos, k_sin, k_norm, eps, DIM, WIDTH, REACH)
        sources = q + (origin + (head * GROUP + own_heads) * q_step)[:, None]
        queries = turn(sources, inside, q_cos, q_sin, q_norm, eps, DIM, WIDTH, REACH)
        if STORES:  # noqa: SIM102 (the outer test is decided when compiling)
            if split == splits - 1:  # the split with the fewest keys also takes the token's own
                tl.store(keys + target, own_k, mask=dims < DIM)
                tl.store(values + target, own_v, mask=dims < DIM)
                peak = tl.sum(queries.to(tl.float32) * own_k.to(tl.float32), 1)
                if CAP is not None:
                    peak = capped(peak, CAP)
                peak *= scale
                mixed += own_v.to(tl.float32)
                total += 1
    else:
        wait_for_previous(PDL)
        queries = tl.load(out + heads[:, None] * DIM + dims, mask=inside, other=0)

    for first in range(begin, end, KEYS):
        here = first + tl.arange(0, KEYS)
        stored = (here >= oldest) & (here < end)
        visible = stored[None, :]
        if TREE:
            nodes = (here - start)[None, :]
            visible &= (nodes < 0) | ((seen >> tl.minimum(tl.maximum(nodes, 0), 62) & 1) == 1)
            if WINDOW is not None:
                visible &= here[None, :] > position - WINDOW
        past_k, past_v = load_keys(keys, values, pages, page_stride, head, first, stored, 0, DIM, WIDTH, WIDTH, KEYS)
        mixed, peak, total = absorb(mixed, peak, total, queries, past_k, past_v, visible, scale, CAP)

    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    if parts is None:
        tl.store(out + heads[:, None] * DIM + dims, mixed, mask=inside)
    else:
        tl.store(parts + (heads * splits + split)[:, None] * DIM + dims, mixed, mask=inside)
        tl.store(totals + heads * splits + split, peak + tl.log2(total), mask=served)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: Pointer, totals: Pointer, out: Pointer, sizes: Pointer, splits: Scalar,
    DIM: constexpr, WIDTH: constexpr, SPLITS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    token = tl.program_id(1)
    head = token * tl.num_programs(0) + tl.program_id(0)
    index, dims = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    wait_for_previous(PDL)
    if sizes is not None:  # noqa: SIM102 (the outer test is decided when compiling)
        if token >= tl.load(sizes + 2):
            return
    inside = (index < splits)[:, None] & (dims < DIM)[None, :]
    mixed = tl.load(parts + (head * splits + index)[:, None] * DIM + dims[None, :], mask=inside, other=0)
    logs = tl.load(totals + head * splits + index, mask=index < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), mask=dims < DIM)
