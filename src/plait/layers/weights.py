"""What a layer asks of a checkpoint, and where that comes from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from plait.config.formats import Format
from plait.ops.types import Quantized
from plait.state.ranks import Ranks


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensor, and how ranks share it."""

    name: str
    shape: tuple[int, ...]
    split: int | None = None  # the axis that is divided; None: every rank has a copy
    unit: int = 1  # entries of that axis that stay together; with fewer units than ranks, units are copied
    section: range | None = None  # of that axis, where the tensor is several weights in one
    neutral: float | None = None  # its value among random weights, if it is a norm's or a scale
    deviation: float = 0.02  # of its numbers otherwise
    ordering: bool = False  # it holds each of its indices once
    twin: str | None = None  # the name under which a checkpoint may hold a copy
    lookup: bool = False  # tokens read so little of it that it need not be on the device
    format: Format | None = None  # in which it is kept, if that is a packed one

    def share(self, ranks: Ranks) -> tuple[slice, ...]:
        """This rank's part."""
        index = [slice(0, size) for size in self.shape]
        if self.split is not None:
            whole = self.section or range(self.shape[self.split])
            units = len(whole) // self.unit
            first = ranks.index * units // ranks.count
            end = max((ranks.index + 1) * units // ranks.count, first + 1)
            index[self.split] = slice(whole.start + first * self.unit, whole.start + end * self.unit)
        return tuple(index)


class WeightSource(Protocol):
    formats: Mapping[str, Format] | None  # in a quantized checkpoint, of each weight that it holds packed

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None: ...

    def read(self, weight: Weight, share: tuple[slice, ...], dtype: torch.dtype) -> Iterator[Quantized]:
        """One of those, as it is packed, some rows at a time."""
        ...

    def cache_scale(self, attention: str, plane: str) -> Tensor | None:
        """For keys ("k") or values ("v"): one for all heads, or one for each."""
        ...

    def mapped(self, weight: Weight) -> Tensor | None:
        """The whole weight where it lies in its file, if it has one."""
        ...
