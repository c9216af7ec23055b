"""Embeddings of each token together with the few before it."""

import torch
from torch import Tensor

from plait.ops.reference.batch import slots_before
from plait.ops.types import Batch, Grams, Table


def ngrams(batch: Batch, table: Table, grams: Grams) -> Tensor:
    """A row of each table for each token, side by side and scaled: [tokens, tables * width]."""
    found = (rows[own.to(rows.device)] for rows, own in zip(grams.tables, hashes(batch, table, grams).T, strict=True))
    return torch.cat(list(found), dim=1).to(batch.ids.device, grams.dtype).mul_(grams.scale)


def hashes(batch: Batch, table: Table, grams: Grams) -> Tensor:
    """[tokens, tables]"""
    rows, slots, ids = batch.places[0], batch.slots, [batch.ids]
    unbroken = torch.ones_like(rows, dtype=torch.bool)
    for _ in range(1, grams.factors.shape[1]):
        slots = slots_before(rows, slots, table)
        earlier = table.tokens[rows, slots.clamp(min=0)]
        unbroken &= (slots >= 0) & (earlier != grams.eos)
        ids.append(earlier * unbroken)
    return (torch.stack(ids, dim=1)[:, None] * grams.factors).sum(2) % grams.heights
