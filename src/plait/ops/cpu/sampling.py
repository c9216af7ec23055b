"""From logits to tokens."""

import torch
from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.structs import Fields
from plait.ops.cpu.tape import new
from plait.ops.types import Masks, Table


def mask(kernels: Kernels, scores: Tensor, masks: Masks) -> Tensor:
    out, allowed = new(scores.dtype, *scores.shape), (structs.grid(masks.allowed), masks.rows)
    kernels("mask", len(scores), structs.rows(scores), scores.shape[1], allowed, structs.rows(out))
    return out


def cutoff(kernels: Kernels, scores: Tensor, places: Tensor, table: Table) -> Tensor:
    floors = new(torch.float32, len(scores))
    kernels("cutoff", len(scores), _samples(scores, places, table), floors)
    return floors


def sample(kernels: Kernels, scores: Tensor, places: Tensor, table: Table, floors: Tensor | None) -> Tensor:
    tokens = new(torch.int32, len(scores))
    kernels("sample", len(scores), _samples(scores, places, table), floors, tokens)
    return tokens


def perturb(kernels: Kernels, scores: Tensor, places: Tensor, table: Table) -> Tensor:
    out = new(torch.float32, *scores.shape)
    kernels("perturb", len(scores), _samples(scores, places, table), structs.rows(out))
    return out


def _samples(scores: Tensor, places: Tensor, table: Table) -> Fields:
    return structs.rows(scores), scores.shape[1], structs.places(places), structs.table(table)
