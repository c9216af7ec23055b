"""What encoders and embeddings need beside a decoder's ops.

Only `attend_within` reads a device value on the host, so any back end can use the others.
"""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from plait.config.pooling import Mode
from plait.ops.types import Batch, LayerNorm, Table


def situate(x: Tensor, batch: Batch, table: Table, positions: Tensor, types: Tensor | None) -> Tensor:
    """Adds to `x`, which it may overwrite, the embeddings of each token's text in a pair, and of its position."""
    if types is not None:
        second = batch.slots >= table.second_texts.index_select(0, batch.places[0])
        x += types.index_select(0, second.int()) if len(types) > 1 else types
    return x.add_(positions.index_select(0, batch.places[1]))


def layer_norm(x: Tensor, norm: LayerNorm) -> Tensor:
    return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def attend_within(qkv: Tensor, batch: Batch) -> Tensor:
    """Each token attends to all of its sequence, which lies whole in the step: [tokens, heads * head_dim].

    `qkv` is [tokens, 3, heads, head_dim] and contiguous.
    """
    out, first = qkv.new_empty(qkv[:, 0].shape), 0
    lengths = batch.layout.offsets[: int(batch.layout.sizes[0]) + 1].diff().tolist()
    for length, alike in groupby(lengths):  # neighbours of one length are a batch as they lie
        tokens = slice(first, first := first + length * len(list(alike)))
        # Most CPUs multiply 16-bit numbers slowly.
        q, k, v = qkv[tokens].float().unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4)
        out[tokens].unflatten(0, (-1, length)).copy_(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2))
    return out.flatten(1)


def pool(hidden: Tensor, offsets: Tensor, modes: tuple[Mode, ...]) -> Tensor:
    """[sequences, modes * width] in float32. `offsets` has each sequence's first row, and the end of the last."""
    return torch.cat([_pool(hidden, offsets, mode) for mode in modes], dim=1)


def _pool(hidden: Tensor, offsets: Tensor, mode: Mode) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, offsets[:-1] if mode == "cls" else offsets[1:] - 1).float()
    reduced = torch.segment_reduce(hidden.float(), "max" if mode == "max" else "mean", offsets=offsets, unsafe=True)
    return reduced * offsets.diff().sqrt()[:, None] if mode == "mean_sqrt_len_tokens" else reduced
