"""Lookups, norms and activations."""

from math import ceil

from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.packing import Packed
from plait.ops.cpu.tape import new
from plait.ops.types import Activation, Batch, Grams, Norm, Table

_CAPPED_AT_ONCE = 1 << 14


def gather(kernels: Kernels, table: Packed | Tensor, indices: Tensor, scale: float = 1.0) -> Tensor:
    lookup = indices, structs.stride(indices, 0), float(scale)
    if isinstance(table, Packed):
        assert table.order is None, "only products follow an order"
        out = new(table.dtype, len(indices), table.struct.inputs)
        kernels("unpack", len(indices), table.struct, lookup, structs.rows(out))
        return out
    out, width = new(table.dtype, len(indices), *table.shape[1:]), table.shape[1:].numel()
    source, target = ((x, structs.TYPES.get(x.dtype, 0), structs.stride(x, 0)) for x in (table, out))
    kernels("gather", len(indices), source, width, width * table.element_size(), lookup, target)
    return out


def ngrams(kernels: Kernels, batch: Batch, table: Table, grams: Grams) -> Tensor:
    width, step = grams.tables[0].shape[1], (structs.batch(batch), structs.table(table))
    out = new(grams.dtype, batch.shape.tokens, len(grams.tables) * width)
    for index, rows in enumerate(grams.tables):
        hashing = grams.heights[index], grams.factors[index], grams.factors.shape[1], grams.eos
        own = structs.rows(out[:, index * width :])
        kernels("ngrams", len(out), step, structs.rows(rows), width, hashing, float(grams.scale), own)
    return out


def rms_norm(
    kernels: Kernels,
    x: Tensor,
    norm: Norm,
    *,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    out, width = new(x.dtype, *x.shape), len(norm.weight)
    after = structs.rows(gate), structs.rows(residual), structs.row(scale), structs.rows(out)
    kernels("norm", len(x), structs.rows(x), x.shape[1] // width, width, structs.norm(norm), after)
    return out


def activate(kernels: Kernels, x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    out, width = new(x.dtype, len(x), x.shape[1:].numel()), x.shape[-1]
    heads = structs.rows(x), out.shape[1] // width, structs.stride(x, -2), width
    kernels("activate", len(x), heads, structs.activation(activation), structs.rows(up), structs.rows(out))
    return out


def cap(kernels: Kernels, x: Tensor, limit: float) -> Tensor:
    parts = ceil(x.shape[1] / _CAPPED_AT_ONCE)
    kernels("cap", len(x) * parts, structs.rows(x), x.shape[1], parts, float(limit))
    return x
