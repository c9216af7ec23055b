"""Paged attention, over keys and values or over latents."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from plait.ops.reference.paging import Block, read, shared_by_layers, turn
from plait.ops.reference.quantized import from_fp8, to_fp8
from plait.ops.reference.rowwise import cap, rms_norm
from plait.ops.types import Attend, Batch, Latent, PagedKV

# Both are at a time, which bounds the memory that a long context takes.
_EXPANDED_HEADS = 8
_SCORES = 1 << 24


def attention(q: Tensor, kv: tuple[Tensor, Tensor] | None, batch: Batch, cache: PagedKV, attend: Attend) -> Tensor:
    """Norms and rotates Q and K, stores K and V, and attends: [tokens, heads * head_dim].

    Q, K and V are [tokens, their heads, head_dim], and views of one product. Without `kv`, another layer has already
    stored this step's.
    """
    (tokens, heads, dim), kv_heads = q.shape, cache.keys.shape[1]
    shared = shared_by_layers(batch, cache, attend, heads // kv_heads)
    if attend.q_norm:
        q = rms_norm(q, attend.q_norm)
    if kv is None:
        q = turn(q, shared, attend)
    else:
        k, v = kv
        both = torch.cat([q, rms_norm(k, attend.k_norm) if attend.k_norm else k], dim=1)
        q, k = turn(both, shared, attend).split_with_sizes([heads, kv_heads], dim=1)
        if attend.v_norm and attend.q_norm:
            v = torch.rms_norm(v, (dim,), None, attend.q_norm.eps)
        cache.keys[shared.pages, :, shared.offsets] = _stored(k, attend, 0)
        cache.values[shared.pages, :, shared.offsets] = _stored(v, attend, 1)

    out = q.new_zeros(tokens, heads, dim)
    for block in shared.blocks:
        keys, values = _read(cache.keys, block, attend, 0), _read(cache.values, block, attend, 1)
        out[block.tokens] = _attend(q[block.tokens], keys, values, block, attend)
    return out.flatten(1)


def latent(q: Tensor, kv: Tensor, batch: Batch, cache: PagedKV, layer: Latent) -> Tensor:
    """Norms and stores the latents with their rotated keys, and attends: [tokens, heads * value_dim].

    `q` is [tokens, heads, plain_dim + rotary_dim] and `kv` is [tokens, rank + rotary_dim].
    """
    (tokens, heads, _), shape, attend = q.shape, layer.shape, layer.attend
    shared = shared_by_layers(batch, cache, attend, heads)
    turning = torch.cat([q[..., shape.plain_dim :], kv[:, None, shape.rank :]], dim=1)
    turned = turn(turning.unflatten(2, (-1, 2)).mT.flatten(2) if layer.adjacent else turning, shared, attend)
    new = torch.cat([rms_norm(kv[:, : shape.rank], layer.norm), turned[:, -1]], dim=1)
    cache.keys[shared.pages, 0, shared.offsets] = _stored(new, attend, 0)

    out = q.new_zeros(tokens, heads, shape.value_dim)
    for block in shared.blocks:
        stored = _read(cache.keys, block, attend, 0)
        plain, rotary = q[block.tokens, :, : shape.plain_dim], turned[block.tokens, :-1]
        absorbed = isinstance(block.tokens, Tensor) or shape.absorbing_is_cheaper(len(plain))
        out[block.tokens] = (_absorbed if absorbed else _expanded)(plain, rotary, stored, block, layer)
    return out.flatten(1)


def _stored(x: Tensor, attend: Attend, plane: int) -> Tensor:
    return x if attend.scales is None else to_fp8(x / attend.scales[plane, :, None])


def _read(store: Tensor, block: Block, attend: Attend, plane: int) -> Tensor:
    """[sequences, kv_heads, keys, width]"""
    x = read(store, block.addresses).view(len(block.mask), store.shape[1], -1, store.shape[3])
    return x if attend.scales is None else from_fp8(x).mul_(attend.scales[plane, :, None, None])


def _absorbed(plain: Tensor, rotary: Tensor, stored: Tensor, block: Block, layer: Latent) -> Tensor:
    """The queries go down to the latents, and what they gather there comes up to values."""
    to_keys, to_values = layer.up.split_with_sizes([layer.shape.plain_dim, layer.shape.value_dim], dim=1)
    q = torch.cat([(plain.transpose(0, 1) @ to_keys).transpose(0, 1), rotary], dim=2)
    stored = stored.to(block.mask.dtype)  # once, for both keys and values
    mixed = _attend(q, stored, stored, block, layer.attend)[..., : layer.shape.rank]
    return (mixed.transpose(0, 1) @ to_values.mT).transpose(0, 1)


def _expanded(plain: Tensor, rotary: Tensor, stored: Tensor, block: Block, layer: Latent) -> Tensor:
    """The latents come up to each head's keys and values."""
    shape, parts = layer.shape, []
    latents, shared_key = stored.float().split_with_sizes([shape.rank, shape.rotary_dim], dim=3)
    queries = torch.cat([plain, rotary], dim=2)
    for q, up in zip(queries.split(_EXPANDED_HEADS, dim=1), layer.up.split(_EXPANDED_HEADS), strict=True):
        keys, values = (latents @ up.float().mT).split_with_sizes([shape.plain_dim, shape.value_dim], dim=3)
        keys = torch.cat([keys, shared_key.expand(-1, len(up), -1, -1)], dim=3)
        wider = pad(values, (0, max(keys.shape[3] - shape.value_dim, 0)))  # torch's fast kernel wants equal widths
        parts.append(_attend(q, keys, wider, block, layer.attend)[..., : shape.value_dim])
    return torch.cat(parts, dim=1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, block: Block, attend: Attend) -> Tensor:
    """`q` and the result are [the block's tokens, heads, width], the others [sequences, kv_heads, keys, width]."""
    (sequences, kv_heads, _, dim), heads, mask, sinks = keys.shape, q.shape[1], block.mask, attend.sinks
    queries, keys, values = (x.to(mask.dtype) for x in (q, keys, values))
    if isinstance(block.tokens, Tensor):  # decode rows, where the heads that share K and V act as further queries
        rows = queries.view(sequences, -1, kv_heads, heads // kv_heads, dim).transpose(1, 2)
        sinks = None if sinks is None else sinks.view(kv_heads, -1).repeat(1, rows.shape[2])
        mixed = _mix(rows.flatten(2, 3), keys, values, mask, sinks, attend).view(rows.shape)
    else:
        mixed = _mix(queries[None].transpose(1, 2), keys, values, mask, sinks, attend)
    return mixed.transpose(1, 2).reshape(len(q), heads, -1).to(q.dtype)


def _mix(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, attend: Attend) -> Tensor:
    """All are [sequences, their heads, queries or keys, width]. `sinks` has one for each head, or head and query."""
    if attend.cap is None and sinks is None:
        grouped = q.shape[1] != keys.shape[1]
        return scaled_dot_product_attention(q, keys, values, mask, scale=attend.scale, enable_gqa=grouped)
    (sequences, heads, rows, _), kv_heads, parts = q.shape, keys.shape[1], []
    keys, values, mask = keys.float().mT, values.float(), mask.expand(-1, -1, rows, -1)
    step = max(_SCORES // (sequences * heads * keys.shape[3]), 1)
    for some in (slice(first, first + step) for first in range(0, rows, step)):
        scores = (q[:, :, some].float().reshape(sequences, kv_heads, -1, q.shape[3]) @ keys).mul_(attend.scale)
        scores = (scores if attend.cap is None else cap(scores, attend.cap)).view(sequences, heads, -1, keys.shape[3])
        total = scores.add_(mask[:, :, some]).logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.view(heads, -1, 1).expand(-1, rows, -1)[:, some])
        mixed = scores.sub_(total).exp_().view(sequences, kv_heads, -1, keys.shape[3]) @ values
        parts.append(mixed.view(sequences, heads, -1, values.shape[3]))
    return torch.cat(parts, dim=2)
