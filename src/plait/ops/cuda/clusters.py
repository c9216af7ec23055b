"""An output layer that reads only the rows of the likeliest clusters of tokens."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import Pointer, card, ceil_div, let_next_start, power_of_two, wait_for_previous

_RANKED, _TOKENS = 8, 16  # clusters, and tokens of one, in a program


def clustered(x: Tensor, scores: Tensor, weight: Tensor, members: Tensor, chosen: int) -> Tensor:
    (rows, width), (clusters, size), launch = x.shape, members.shape, card(x.device).launch
    logits, best = x.new_empty(rows, clusters * size), members.new_empty(rows, chosen)
    _rank[(ceil_div(clusters, _RANKED), rows)](
        scores, best, logits, CLUSTERS=clusters, SIZE=size, CHOSEN=chosen, OWN=_RANKED, ALL=power_of_two(clusters),
        FILLED=power_of_two(_RANKED * size), **launch,
    )  # fmt: skip
    _score[(ceil_div(size, _TOKENS), chosen, rows)](
        x, weight, members, best, logits, x.stride(0), VOCABULARY=clusters * size, SIZE=size, INPUTS=width,
        WIDTH=power_of_two(width), TOKENS=_TOKENS, **launch,
    )  # fmt: skip
    return logits


@triton.jit
def _rank(
    scores: Pointer, best: Pointer, logits: Pointer,
    CLUSTERS: constexpr, SIZE: constexpr, CHOSEN: constexpr, OWN: constexpr, ALL: constexpr, FILLED: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """A cluster's rank is the number of better ones, so nothing is sorted. Each program also bars some logits."""
    let_next_start(PDL)
    row, own, others = tl.program_id(1).to(tl.int64), tl.program_id(0) * OWN + tl.arange(0, OWN), tl.arange(0, ALL)
    ids = tl.program_id(0) * OWN * SIZE + tl.arange(0, FILLED)
    wait_for_previous(PDL)
    mine = tl.load(scores + row * CLUSTERS + own, mask=own < CLUSTERS, other=0).to(tl.float32)[:, None]
    theirs = tl.load(scores + row * CLUSTERS + others, mask=others < CLUSTERS, other=float("-inf")).to(tl.float32)
    tl.store(logits + row * (CLUSTERS * SIZE) + ids, float("-inf"), mask=ids < CLUSTERS * SIZE)
    # With NaN the ranks would have gaps, and a cluster would be read from wherever an old number pointed.
    mine, theirs = tl.where(mine == mine, mine, 0.0), tl.where(theirs == theirs, theirs, 0.0)[None, :]
    ranks = tl.sum(((theirs > mine) | ((theirs == mine) & (others[None, :] < own[:, None]))).to(tl.int32), 1)
    tl.store(best + row * CHOSEN + ranks, own, mask=(own < CLUSTERS) & (ranks < CHOSEN))


@triton.jit
def _score(
    x: Pointer, weight: Pointer, members: Pointer, best: Pointer, logits: Pointer, stride: constexpr,
    VOCABULARY: constexpr, SIZE: constexpr, INPUTS: constexpr, WIDTH: constexpr, TOKENS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, inputs = tl.program_id(2).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    index = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    wait_for_previous(PDL)
    values = tl.load(x + row * stride + inputs, mask=inputs < INPUTS, other=0).to(tl.float32)
    cluster = tl.load(best + row * tl.num_programs(1) + tl.program_id(1))
    ids = tl.load(members + cluster * SIZE + index, mask=index < SIZE, other=0).to(tl.int64)
    weights = tl.load(weight + ids[:, None] * INPUTS + inputs, mask=inputs < INPUTS, other=0).to(tl.float32)
    tl.store(logits + row * VOCABULARY + ids, tl.sum(weights * values, 1), mask=index < SIZE)
