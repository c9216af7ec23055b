"""Chooses each token's experts from its router's logits."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous

_TAKEN = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["tokens"])
def choose(
    logits: Pointer, preferences: Pointer, scales: Pointer, rows: Pointer, ids: Pointer, weights: Pointer,
    counts: Pointer, members: Pointer, tokens: Scalar,
    EXPERTS: constexpr, CHOICES: constexpr, CHOSEN: constexpr, SIGMOID: constexpr, RENORMALIZE: constexpr,
    GROUPS: constexpr, KEPT: constexpr, BEST: constexpr, SHARED: constexpr, GATED: constexpr,
    WIDTH: constexpr, GROUP_WIDTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A pair is a token and one of its slots. Padding, like the identity, gets the id -1, but weighs nothing.

    With `counts`, which start at zero, each pair also joins its expert's row of `members`, in no fixed order.
    """
    let_next_start(PDL)
    token, index = tl.program_id(0), tl.arange(0, WIDTH)
    inside, live, first = index < CHOICES, tl.load(rows + token) > 0, token * (CHOSEN + SHARED)
    scale, merits = tl.load(scales + index, mask=inside, other=0), tl.zeros([WIDTH], tl.float32)
    if preferences is not None:
        merits = tl.load(preferences + index, mask=inside, other=0)
    logits += token.to(tl.int64) * (CHOICES + GATED)
    wait_for_previous(PDL)
    scores, shared_weight = tl.load(logits + index, mask=inside, other=float("-inf")), 1.0
    if GATED:
        shared_weight = tl.sigmoid(tl.load(logits + CHOICES))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits += scores
    if KEPT < GROUPS:
        merits = _within_best_groups(merits, index, CHOICES // GROUPS, GROUPS, KEPT, BEST, GROUP_WIDTH)

    # As integers of the same order, whose maximum takes a warp one instruction, and among which NaN is a number.
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(inside, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    slots = tl.full([WIDTH], -1, tl.int32)
    for slot in tl.static_range(CHOSEN):
        best = index == tl.min(tl.where(keys == tl.max(keys), index, WIDTH))
        slots, keys = tl.where(best, slot, slots), tl.where(best, _TAKEN, keys)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(slots >= 0, scores, 0)) + 1e-20
    experts = tl.where(index < EXPERTS, index, -1)
    _enlist(ids, weights, counts, members, tokens, first + slots, experts, scores * scale, slots >= 0, live)
    if SHARED:
        more = tl.arange(0, 64)
        pairs = first + CHOSEN + more
        _enlist(ids, weights, counts, members, tokens, pairs, EXPERTS + more, shared_weight, more < SHARED, live)


@triton.jit
def _within_best_groups(
    merits: Block, index: Block, SIZE: constexpr, GROUPS: constexpr, KEPT: constexpr, BEST: constexpr, WIDTH: constexpr
) -> Block:
    groups = tl.arange(0, WIDTH)
    belongs = (index[None, :] // SIZE == groups[:, None]) & (groups < GROUPS)[:, None]
    own = tl.where(belongs, merits[None, :], float("-inf"))
    worth, top = tl.max(own, 1, return_indices=True)
    if BEST == 2:
        worth += tl.max(tl.where(index[None, :] == top[:, None], float("-inf"), own), 1)
    ties = (worth[None, :] == worth[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((worth[None, :] > worth[:, None]) | ties).to(tl.int32), 1)
    return tl.max(tl.where((ahead < KEPT)[:, None], own, float("-inf")), 0)


@triton.jit
def _enlist(
    ids: Pointer, weights: Pointer, counts: Pointer, members: Pointer, tokens: Scalar, pairs: Block, experts: Block,
    weight: Block, mask: Block, live: Scalar,
) -> None:  # fmt: skip
    experts = tl.where(live, experts, -1)
    tl.store(ids + pairs, experts, mask=mask)
    tl.store(weights + pairs, tl.where(live, weight, 0), mask=mask)
    if counts is not None:
        mask &= experts >= 0
        place = tl.atomic_add(counts + experts, 1, mask=mask, sem="relaxed")
        tl.store(members + experts * tokens + place, pairs, mask=mask)
