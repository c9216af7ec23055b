"""Arguments of ops as the fields of the C structs with the same names."""

from dataclasses import fields
from typing import Any, get_args

import torch
from torch import Tensor

from plait.ops import types
from plait.ops.types import Activation, Clamp, Norm

Fields = tuple[Any, ...]

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}  # bytes are E4M3 numbers
_ACTIVATIONS = (None, *get_args(Activation))
_TABLE_COLUMNS = [field.name for field in fields(types.Table)[2:]]


def row(x: Tensor | None) -> Fields:
    return (0, 0) if x is None else (x.data_ptr(), TYPES[x.dtype])


def rows(x: Tensor | None) -> Fields:
    """Along the first axis."""
    if x is None:
        return 0, 0, 0
    assert x.stride(-1) == 1 or x.shape[-1] == 1
    return x.data_ptr(), TYPES[x.dtype], stride(x, 0)


def stride(x: Tensor, axis: int) -> int:
    return x.stride(axis) * x.element_size()


def grid(x: Tensor) -> Fields:
    return x.data_ptr(), x.stride(0)


def places(x: Tensor) -> Fields:
    assert x.stride(1) == 1 or x.shape[1] == 1
    return x.data_ptr(), x.data_ptr() + stride(x, 0)


def norm(given: Norm | None) -> Fields:
    return (0, 0, 0) if given is None else (*row(given.weight), float(given.eps))


def activation(given: Activation | Clamp | None) -> Fields:
    if isinstance(given, Clamp):
        return len(_ACTIVATIONS), float(given.limit), float(given.slope)
    return _ACTIVATIONS.index(given), 0, 0


def table(given: types.Table) -> Fields:
    return grid(given.tokens), grid(given.parents), *(getattr(given, name) for name in _TABLE_COLUMNS)


def layout(given: types.Layout) -> Fields:
    return given.sizes, given.rows, given.starts, given.offsets


def batch(given: types.Batch) -> Fields:
    shape = given.shape
    sizes = shape.tokens, shape.drafts, shape.tentative, shape.frozen
    return *sizes, *layout(given.layout), given.ids, *places(given.places), given.slots, given.starts, given.ancestors
