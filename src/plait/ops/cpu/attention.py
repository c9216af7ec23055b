"""Paged attention, over keys and values or over latents."""

from dataclasses import replace
from math import ceil

import torch
from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.structs import Fields
from plait.ops.cpu.tape import new
from plait.ops.types import Attend, Batch, Latent, PagedKV

_NO_WINDOW = 2**31


def attention(
    kernels: Kernels, q: Tensor, kv: tuple[Tensor, Tensor] | None, batch: Batch, cache: PagedKV, attend: Attend
) -> Tensor:
    tokens, heads, dim = q.shape
    out = new(q.dtype, tokens, heads * dim)
    job = _Attention(batch, cache, attend, heads, dim, out)
    k, v = kv or (None, None)
    norms = structs.norm(attend.q_norm), structs.norm(attend.k_norm), attend.v_norm and attend.q_norm is not None
    kernels("rotate", tokens * job.kv_heads, job.struct, _heads(q), _heads(k), _heads(v), _rotary(attend), norms)
    job.run(kernels)
    return out


def latent(kernels: Kernels, q: Tensor, kv: Tensor, batch: Batch, cache: PagedKV, layer: Latent) -> Tensor:
    """Prompts too attend to the latents as they are, which needs no room for expanded keys."""
    (tokens, heads, _), shape = q.shape, layer.shape
    mixed, out = new(torch.float32, tokens, heads * shape.rank), new(q.dtype, tokens, heads * shape.value_dim)
    scales = layer.attend.scales
    attend = layer.attend if scales is None else replace(layer.attend, scales=scales[:1].expand(2, -1))
    job = _Attention(batch, PagedKV(cache.keys, cache.keys, cache.table), attend, heads, shape.rank, mixed)
    own = (
        *(job.struct, _heads(q), structs.rows(kv), _rotary(layer.attend), layer.adjacent, structs.norm(layer.norm)),
        *(structs.rows(layer.up.flatten(0, 1)), shape.plain_dim, shape.value_dim, structs.rows(out)),
    )
    tasks = ceil(tokens / kernels.constant("latent_tokens")) * heads
    kernels("store_latent", tokens, own)
    kernels("absorb", tasks, own)
    job.run(kernels)
    kernels("lift", tasks, own)
    return out


class _Attention:
    """Attends with queries that an earlier job leaves in its buffer."""

    def __init__(self, batch: Batch, cache: PagedKV, attend: Attend, heads: int, value_dim: int, out: Tensor) -> None:
        keys, size = cache.keys, cache.keys.element_size()
        _, self.kv_heads, _, dim = keys.shape
        self._shape, self._heads, self._value_dim = batch.shape, heads, value_dim
        strides = (stride * size for stride in keys.stride()[:3])
        assert (attend.scales is None) == keys.dtype.is_floating_point, "bytes need scales, and only they take them"
        scales = (None, None) if attend.scales is None else structs.places(attend.scales)
        pages = keys, cache.values, structs.TYPES[keys.dtype], *strides, self.kv_heads, dim, value_dim, scales
        queries = new(torch.float32, batch.shape.tokens, heads, dim)
        scoring = float(attend.cap or 0), attend.sinks, min(attend.window or _NO_WINDOW, _NO_WINDOW)
        self.struct = structs.batch(batch), pages, structs.grid(cache.table), heads, queries, scoring, structs.rows(out)

    def run(self, kernels: Kernels) -> None:
        shape, parts = self._shape, kernels.constant("parts")
        if decodes := min(shape.decodes, shape.tokens):
            partial = new(torch.float32, decodes, self._heads, parts, 2 + self._value_dim)
            kernels("decode", decodes * self.kv_heads * parts, self.struct, partial)
            kernels("merge", decodes * self.kv_heads, self.struct, partial)
        if shape.prompts:
            blocks = ceil(shape.tokens * (self._heads // self.kv_heads) / kernels.constant("queries"))
            kernels("prefill", blocks * self.kv_heads, self.struct)


def _heads(x: Tensor | None) -> Fields:
    return structs.rows(x), 0 if x is None else structs.stride(x, 1)


def _rotary(attend: Attend) -> Fields:
    angles = attend.rotary
    return (
        angles,
        structs.TYPES[angles.dtype],
        structs.stride(angles, 0),
        angles.shape[1] // 2,
        attend.reach,
        float(attend.scale),
    )
