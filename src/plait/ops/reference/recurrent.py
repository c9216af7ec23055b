"""The short convolution and the gated delta rule. Both update each sequence's state in place.

Tentative tokens leave the state alone. They follow their ancestors, and log what `fold` needs to take them in.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from plait.ops.types import Batch, Delta, Paths, States

_CHUNK = 64  # tokens of a prompt that the delta rule takes at once


def convolve(x: Tensor, taps: Tensor, batch: Batch, tails: States) -> Tensor:
    """silu of the sum of each channel's last few values times its taps: [tokens, channels].

    `taps` is [tokens, taps, channels], or [1, taps, channels] for the same at every token; the last tap meets the
    token itself. `tails` holds each sequence's last inputs, [taps - 1, channels], the oldest first.
    """
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    for tokens, tail, log in _sequences(batch, tails):
        if log is None:
            inputs = torch.cat([tail, x[tokens]])
            tail.copy_(inputs[-len(tail) :])
            windows = inputs.float().unfold(0, len(tail) + 1, 1).mT  # [tokens, taps, channels]
        else:
            paths = _paths(batch, tokens)
            log[paths[0][-1] : paths[-1][-1] + 1] = x[tokens]
            windows = torch.stack([torch.cat([tail, log[path]])[-1 - len(tail) :] for path in paths]).float()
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
    for tokens, state, log in _sequences(batch, states):
        if log is not None:
            trial, held = state.clone(), list[int]()
            for token, path in enumerate(_paths(batch, tokens), tokens.start):
                if path[:-1] != held:
                    _replay(trial.copy_(state), log[path[:-1]])
                own = (*(x[token] for x in inputs), log[path[-1]])
                v[token], held = _one_token(trial, *own).flatten(), path
            continue
        if tokens.stop - tokens.start == 1:
            v[tokens] = _one_token(state, *(x[tokens.start] for x in inputs)).flatten()
            continue
        for first in range(tokens.start, tokens.stop, _CHUNK):
            chunk = slice(first, min(first + _CHUNK, tokens.stop))
            v[chunk] = _one_chunk(state, *(x[chunk].transpose(0, 1) for x in inputs)).transpose(0, 1).flatten(1)
    return v


def fold(states: States, tails: States, paths: Paths) -> None:
    """Has stacks of states and tails take in each sequence's path."""
    assert states.log is not None and tails.log is not None
    for row, _, path in paths.listed():
        page = int(states.table[row, 0])
        for state, log in zip(states.buffer[page], states.log[row], strict=True):
            _replay(state, log[path])
        tail = tails.buffer[page]
        tail.copy_(torch.cat([tail, tails.log[row, :, path]], dim=1)[:, len(path) :])


def _sequences(batch: Batch, states: States) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each one's tokens and state, and its log if the tokens are tentative."""
    count, decodes, _ = batch.layout.sizes.tolist()
    offsets, rows = batch.layout.offsets[: count + 1].tolist(), batch.layout.rows[:count]
    for index, page in enumerate(states.table[rows, 0].tolist()):
        log = None
        if batch.shape.tentative and index < decodes:
            assert states.log is not None
            log = states.log[int(rows[index])]
        yield slice(offsets[index], offsets[index + 1]), states.buffer[page], log


def _paths(batch: Batch, tokens: slice) -> list[list[int]]:
    """The nodes on the way to each token, its own last."""
    return [
        [node for node in range(bits.bit_length()) if bits >> node & 1] for bits in batch.ancestors[tokens].tolist()
    ]


def _replay(state: Tensor, records: Tensor) -> None:
    _, value_dim, key_dim = state.shape
    for record in records:
        key, update, decay = record[:, None, : key_dim + value_dim + 1].split([key_dim, value_dim, 1], dim=2)
        state.mul_(decay).addcmul_(update.mT, key)


def _unit(x: Tensor, heads: int) -> Tensor:
    x = x.float()
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, record: Tensor | None = None
) -> Tensor:
    """Every argument's first axis is the head."""
    decay = decay.exp()[:, None]
    state *= decay[:, None]
    update = (v[:, None] - k[:, None] @ state.mT) * strength[:, None, None]
    state.addcmul_(update.mT, k[:, None])
    if record is not None:
        record[:, : k.shape[1] + v.shape[1] + 1] = torch.cat([k, update[:, 0], decay], dim=1)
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
