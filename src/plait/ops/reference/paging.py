"""What every attention layer of a step shares (addresses, masks, angles), worked out once."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.config.memory import PAGE
from plait.ops.types import Attend, Batch, PagedKV

_QUERIES = 256  # of a prompt at a time, which bounds the mask and skips most hidden keys
_KEYS = 1 << 15  # gathered for decode rows at a time


@dataclass(frozen=True)
class Block:
    """Sequences that attend together, each with the same number of queries."""

    tokens: Tensor | slice  # of the step, sequence by sequence
    addresses: Tensor  # [sequences * kv_heads * keys]
    mask: Tensor  # [sequences, 1, queries, keys]; 0 or -inf, in the type to compute in


@dataclass(frozen=True)
class Shared:
    cos: Tensor  # [tokens, 1, 2 * reach]
    sin: Tensor  # negated in the first half
    pages: Tensor  # [tokens]; where the new K and V go
    offsets: Tensor
    blocks: list[Block]


_steps: WeakKeyDictionary[Batch, dict[tuple[object, ...], Shared]] = WeakKeyDictionary()


def turn(x: Tensor, shared: Shared, attend: Attend) -> Tensor:
    span = 2 * attend.reach
    if span == x.shape[-1]:
        return torch.addcmul(x * shared.cos, x.roll(attend.reach, -1), shared.sin).to(x.dtype)
    return torch.cat([turn(x[..., :span], shared, attend), x[..., span:]], dim=-1)


def read(store: Tensor, addresses: Tensor) -> Tensor:
    """The vectors that begin at these element offsets. Selecting rows is far quicker than indexing."""
    pages, heads, _, dim = store.shape
    last = (pages - 1) * store.stride(0) + (heads * PAGE - 1) * dim
    return store.as_strided((last + 1, dim), (1, 1)).index_select(0, addresses)


def shared_by_layers(batch: Batch, cache: PagedKV, attend: Attend, group: int) -> Shared:
    known = _steps.setdefault(batch, {})
    key = (id(cache.table), id(attend.rotary), attend.window, group)
    if key not in known:
        rows, positions = batch.places
        cos, sin = attend.rotary[positions, None].chunk(2, dim=-1)
        if still := attend.reach - cos.shape[-1]:
            cos, sin = pad(cos, (0, still), value=1.0), pad(sin, (0, still))
        blocks = list(_decode_blocks(batch, cache, attend, group))
        if batch.shape.prompts:
            blocks += _prompt_blocks(batch, cache, attend)
        pages, offsets = cache.table[rows, batch.slots // PAGE].long(), batch.slots.long() % PAGE
        known[key] = Shared(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), pages, offsets, blocks)
    return known[key]


def _decode_blocks(batch: Batch, cache: PagedKV, attend: Attend, group: int) -> Iterator[Block]:
    """Decode and verify rows with as many tokens and about as many keys go together."""
    sequences, _, decode_tokens = batch.layout.sizes.tolist()
    offsets = batch.layout.offsets[: sequences + 1]
    firsts, ends = offsets[:-1][offsets[:-1] < decode_tokens], offsets[1:][offsets[1:] <= decode_tokens]
    rows, positions = batch.places[:, firsts]  # no later token of a row has an earlier position
    oldest = (positions - attend.window + 1).clamp(min=0) if attend.window else torch.zeros_like(positions)
    newest = batch.slots[ends - 1]
    lengths = newest + 1 - oldest
    classes = (ends - firsts) * 32 + lengths.clamp(min=256).float().log2().ceil().int()
    for kind in classes.unique().tolist():
        queries, size = divmod(kind, 32)
        for alike in (classes == kind).nonzero()[:, 0].split(max(1, _KEYS >> size)):
            tokens = firsts[alike, None] + torch.arange(queries, device=rows.device)
            slots = oldest[alike, None] + torch.arange(int(lengths[alike].max()), device=rows.device)
            nodes = slots[:, None] - batch.starts[tokens, None]  # [sequences, queries, keys]
            visible = slots[:, None] <= batch.slots[tokens, None]
            if batch.shape.drafts:
                visible &= (nodes < 0) | (batch.ancestors[tokens, None] >> nodes.clamp(0, 62) & 1).bool()
            if attend.window:  # in a tree, distance is counted in ancestors and not in slots
                visible &= visible.flip(2).cumsum(2).flip(2) <= attend.window
            # A key that no query sees is replaced by one that is stored, since even a masked NaN would spread.
            slots = torch.where(visible.any(1), slots, newest[alike, None])
            visible = visible.repeat_interleave(group, dim=1) if queries > 1 else visible
            yield _block(tokens.flatten(), rows[alike], slots, visible, cache)


def _prompt_blocks(batch: Batch, cache: PagedKV, attend: Attend) -> Iterator[Block]:
    sequences, decodes, _ = batch.layout.sizes.tolist()
    offsets = batch.layout.offsets[: sequences + 1].tolist()
    for begin, end in zip(offsets[decodes:], offsets[decodes + 1 :], strict=False):
        for first in range(begin, end, _QUERIES):
            tokens = slice(first, min(first + _QUERIES, end))
            own = batch.slots[tokens, None]
            window = attend.window or 1 << 30
            slots = torch.arange(max(0, int(own[0]) - window + 1), int(own[-1]) + 1, device=own.device)
            visible = (slots > own - window) & (slots <= own)
            yield _block(tokens, batch.places[0, first : first + 1], slots[None], visible[None], cache)


def _block(tokens: Tensor | slice, rows: Tensor, slots: Tensor, visible: Tensor, cache: PagedKV) -> Block:
    page_stride, head_stride, slot_stride, _ = cache.keys.stride()
    starts = cache.table[rows[:, None], slots // PAGE].long() * page_stride + slots % PAGE * slot_stride
    heads = torch.arange(cache.keys.shape[1], device=rows.device)[:, None] * head_stride
    # With several queries, float32 repays its copy: most CPUs multiply 16-bit numbers slowly.
    dtype = cache.keys.dtype if visible.shape[1] == 1 and cache.keys.is_floating_point() else torch.float32
    mask = torch.where(visible[:, None], 0.0, -torch.inf).to(dtype)
    return Block(tokens, (starts[:, None] + heads).flatten(), mask)
