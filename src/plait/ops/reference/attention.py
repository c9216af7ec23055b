"""Paged attention. What every layer of a step shares (addresses, masks, angles) is worked out once."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from plait.config.memory import PAGE
from plait.ops.reference.rowwise import cap, rms_norm
from plait.ops.types import Attend, Batch, PagedKV

_QUERIES = 256  # of a prompt at a time, which bounds the mask and skips most hidden keys
_KEYS = 1 << 15  # gathered for decode rows at a time


@dataclass(frozen=True)
class _Block:
    """Sequences that attend together, each with the same number of queries."""

    tokens: Tensor | slice  # of the step, sequence by sequence
    addresses: Tensor  # [sequences * kv_heads * keys]
    mask: Tensor  # [sequences, 1, queries, keys]; 0 or -inf


@dataclass(frozen=True)
class _Shared:
    cos: Tensor  # [tokens, 1, 2 * reach]
    sin: Tensor  # negated in the first half
    pages: Tensor  # [tokens]; where the new K and V go
    offsets: Tensor
    blocks: list[_Block]


_steps: WeakKeyDictionary[Batch, dict[tuple[object, ...], _Shared]] = WeakKeyDictionary()


def attention(q: Tensor, kv: tuple[Tensor, Tensor] | None, batch: Batch, cache: PagedKV, attend: Attend) -> Tensor:
    """Norms and rotates Q and K, stores K and V, and attends: [tokens, heads * head_dim].

    Q, K and V are [tokens, their heads, head_dim], and views of one product. Without `kv`, another layer has already
    stored this step's.
    """
    (tokens, heads, dim), kv_heads = q.shape, cache.keys.shape[1]
    shared = _shared(batch, cache, attend)
    if attend.q_norm:
        q = rms_norm(q, attend.q_norm)
    if kv is None:
        q = _turn(q, shared, attend)
    else:
        k, v = kv
        both = torch.cat([q, rms_norm(k, attend.k_norm) if attend.k_norm else k], dim=1)
        q, k = _turn(both, shared, attend).split_with_sizes([heads, kv_heads], dim=1)
        if attend.v_norm and attend.q_norm:
            v = torch.rms_norm(v, (dim,), None, attend.q_norm.eps)
        cache.keys[shared.pages, :, shared.offsets] = k
        cache.values[shared.pages, :, shared.offsets] = v

    out = q.new_zeros(tokens, heads, dim)
    for block in shared.blocks:
        sequences, _, queries, _ = block.mask.shape
        keys, values = (
            _read(x, block.addresses).view(sequences, kv_heads, -1, dim) for x in (cache.keys, cache.values)
        )
        if queries == 1:  # the heads that share K and V act as its queries
            mixed = _mix(q[block.tokens].view(sequences, kv_heads, -1, dim), keys, values, block.mask, attend)
        else:  # with many queries, float32 repays its copy: most CPUs multiply 16-bit numbers slowly
            chunk = q[None, block.tokens].transpose(1, 2).float()
            mixed = _mix(chunk, keys.float(), values.float(), block.mask.float(), attend).transpose(1, 2)
        out[block.tokens] = mixed.reshape(-1, heads, dim).to(out.dtype)
    return out.flatten(1)


def _turn(x: Tensor, shared: _Shared, attend: Attend) -> Tensor:
    span = 2 * attend.reach
    if span == x.shape[-1]:
        return torch.addcmul(x * shared.cos, x.roll(attend.reach, -1), shared.sin).to(x.dtype)
    return torch.cat([_turn(x[..., :span], shared, attend), x[..., span:]], dim=-1)


def _mix(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, attend: Attend) -> Tensor:
    """All are [sequences, their heads, queries or keys, head_dim]."""
    if attend.cap is None:
        grouped = q.shape[1] != keys.shape[1]
        return scaled_dot_product_attention(q, keys, values, mask, scale=attend.scale, enable_gqa=grouped)
    scores = q.float().unflatten(1, (keys.shape[1], -1)) @ keys.float().mT[:, :, None]
    weights = (cap(scores * attend.scale, attend.cap) + mask[:, :, None]).softmax(-1)
    return (weights @ values.float()[:, :, None]).flatten(1, 2)


def _read(store: Tensor, addresses: Tensor) -> Tensor:
    """The vectors that begin at these element offsets. Selecting rows is far quicker than indexing."""
    pages, heads, _, dim = store.shape
    last = (pages - 1) * store.stride(0) + (heads * PAGE - 1) * dim
    return store.as_strided((last + 1, dim), (1, 1)).index_select(0, addresses)


def _shared(batch: Batch, cache: PagedKV, attend: Attend) -> _Shared:
    known = _steps.setdefault(batch, {})
    key = (id(cache.table), id(attend.rotary), attend.window, attend.causal)
    if key not in known:
        rows, positions = batch.places
        cos, sin = attend.rotary[positions, None].chunk(2, dim=-1)
        if still := attend.reach - cos.shape[-1]:
            cos, sin = pad(cos, (0, still), value=1.0), pad(sin, (0, still))
        blocks = list(_decode_blocks(batch, cache, attend))
        if batch.shape.prompts:
            blocks += _prompt_blocks(batch, cache, attend)
        pages, offsets = cache.table[rows, batch.slots // PAGE].long(), batch.slots.long() % PAGE
        known[key] = _Shared(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), pages, offsets, blocks)
    return known[key]


def _decode_blocks(batch: Batch, cache: PagedKV, attend: Attend) -> Iterator[_Block]:
    """Each token of a decode or verify row is a sequence of one query. Those of like length go together."""
    rows, positions = batch.places[:, : int(batch.layout.sizes[2])]
    oldest = (positions - attend.window + 1).clamp(min=0) if attend.window else torch.zeros_like(positions)
    lengths = batch.slots[: len(rows)] + 1 - oldest
    classes = lengths.clamp(min=256).float().log2().ceil()
    for size in classes.unique().tolist():
        for tokens in (classes == size).nonzero()[:, 0].split(max(1, _KEYS >> int(size))):
            own, ancestors = batch.slots[tokens, None], batch.ancestors[tokens, None]
            slots = oldest[tokens, None] + torch.arange(int(lengths[tokens].max()), device=rows.device)
            nodes = slots - batch.starts[tokens, None]
            visible = (slots <= own) & ((nodes < 0) | (ancestors >> nodes.clamp(0, 62) & 1).bool())
            if attend.window:  # in a tree, distance is counted in ancestors and not in slots
                visible &= visible.flip(1).cumsum(1).flip(1) <= attend.window
            # A hidden key is replaced by the token's own, since even a masked NaN would spread.
            yield _block(tokens, rows[tokens], torch.where(visible, slots, own), visible[:, None], cache)


def _prompt_blocks(batch: Batch, cache: PagedKV, attend: Attend) -> Iterator[_Block]:
    sequences, decodes, _ = batch.layout.sizes.tolist()
    offsets = batch.layout.offsets[: sequences + 1].tolist()
    for begin, end in zip(offsets[decodes:], offsets[decodes + 1 :], strict=False):
        for first in range(begin, end, _QUERIES):
            tokens = slice(first, min(first + _QUERIES, end))
            own = batch.slots[tokens, None]
            window = attend.window or 1 << 30
            newest = own[-1] if attend.causal else batch.slots[end - 1]
            slots = torch.arange(max(0, int(own[0]) - window + 1), int(newest) + 1, device=own.device)
            visible = (slots > own - window) & (slots <= (own if attend.causal else newest))
            yield _block(tokens, batch.places[0, first : first + 1], slots[None], visible[None], cache)


def _block(tokens: Tensor | slice, rows: Tensor, slots: Tensor, visible: Tensor, cache: PagedKV) -> _Block:
    page_stride, head_stride, slot_stride, _ = cache.keys.stride()
    starts = cache.table[rows[:, None], slots // PAGE].long() * page_stride + slots % PAGE * slot_stride
    heads = torch.arange(cache.keys.shape[1], device=rows.device)[:, None] * head_stride
    mask = torch.where(visible[:, None], 0.0, -torch.inf).to(cache.keys.dtype)
    return _Block(tokens, (starts[:, None] + heads).flatten(), mask)
