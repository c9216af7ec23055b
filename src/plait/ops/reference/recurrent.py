"""The short convolution and the gated delta rule. Both update each sequence's state in place."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from plait.ops.types import Batch, Delta, States

_CHUNK = 64  # tokens of a prompt that the delta rule takes at once


def convolve(x: Tensor, taps: Tensor, batch: Batch, tails: States) -> Tensor:
    """silu of the sum of each channel's last few values times its taps: [tokens, channels].

    `taps` is [tokens, taps, channels], or [1, taps, channels] for the same at every token; the last tap meets the
    token itself. `tails` holds each sequence's last inputs, [taps - 1, channels], the oldest first.
    """
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    for tokens, tail in _sequences(batch, tails):
        inputs = torch.cat([tail, x[tokens]])
        tail.copy_(inputs[-len(tail) :])
        windows = inputs.float().unfold(0, len(tail) + 1, 1).mT  # [tokens, taps, channels]
        out[tokens] = functional.silu((windows * (taps if len(taps) == 1 else taps[tokens])).sum(1))
    return out


def delta(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, batch: Batch, states: States, rule: Delta) -> Tensor:
    """The gated delta rule: [tokens, heads * value_dim]. It may overwrite `v`.

    q and k are [tokens, key_heads * key_dim], and a and b [tokens, heads]. With q and k scaled to the lengths
    key_dim ** -0.5 and 1, each token does this to each head's state S [value_dim, key_dim]:

        S *= exp(-exp(log_rate) * softplus(a + bias));  S += sigmoid(b) * outer(v - S @ k, k);  out = S @ q
    """
    _, heads, value_dim, key_dim = states.buffer.shape
    queries, keys = (_unit(x.unflatten(1, (-1, key_dim)), heads) for x in (q, k))
    decays = -rule.log_rate.exp() * functional.softplus(a.float() + rule.bias)  # as logarithms
    inputs = (queries * key_dim**-0.5, keys, v.float().unflatten(1, (heads, value_dim)), decays, b.float().sigmoid())
    for tokens, state in _sequences(batch, states):
        if tokens.stop - tokens.start == 1:
            v[tokens] = _one_token(state, *(x[tokens.start] for x in inputs)).flatten()
            continue
        for first in range(tokens.start, tokens.stop, _CHUNK):
            chunk = slice(first, min(first + _CHUNK, tokens.stop))
            v[chunk] = _one_chunk(state, *(x[chunk].transpose(0, 1) for x in inputs)).transpose(0, 1).flatten(1)
    return v


def _sequences(batch: Batch, states: States) -> Iterator[tuple[slice, Tensor]]:
    assert not batch.shape.drafts, "a recurrent state cannot give back a rejected draft"
    count = int(batch.layout.sizes[0])
    offsets = batch.layout.offsets[: count + 1].tolist()
    for index, page in enumerate(states.table[batch.layout.rows[:count], 0].tolist()):
        yield slice(offsets[index], offsets[index + 1]), states.buffer[page]


def _unit(x: Tensor, heads: int) -> Tensor:
    x = x.float()
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _one_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
    """Every argument's first axis is the head."""
    state *= decay.exp()[:, None, None]
    update = (v[:, None] - k[:, None] @ state.mT) * strength[:, None, None]
    state.addcmul_(update.mT, k[:, None])
    return q[:, None] @ state.mT


def _one_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, strengths: Tensor) -> Tensor:
    """Every argument's first axes are the head and the token.

    A token's update depends on those before it only linearly, so one triangular system gives them all.
    """
    since_start = decays.cumsum(1)[..., None]
    between = (since_start - since_start.mT).clamp(max=0).exp().tril()  # a quotient of products would underflow
    errors = v - k @ state.mT * since_start.exp()
    overlaps = k @ k.mT * between * strengths[..., None]
    updates = torch.linalg.solve_triangular(overlaps, errors * strengths[..., None], upper=False, unitriangular=True)
    out: Tensor = q @ state.mT * since_start.exp() + (q @ k.mT * between) @ updates
    state *= since_start[:, -1:].exp()
    state.baddbmm_(updates.mT, k * between[:, -1, :, None])
    return out
