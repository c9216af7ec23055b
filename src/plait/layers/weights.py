"""What a layer asks of a checkpoint, and where that comes from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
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
    order: bytes | None = None  # int32; in which that axis, or its section, is taken, if not in the checkpoint's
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
            own = self._span(ranks.index, ranks.count)
            index[self.split] = slice(own.start, own.stop)
        return tuple(index)

    def spans(self, ranks: int) -> list[range]:
        """Each rank's entries of the axis that is divided."""
        return [self._span(rank, ranks) for rank in range(ranks)]

    def _span(self, rank: int, ranks: int) -> range:
        whole = self.section or range(self.shape[self.split or 0])
        units = -(-len(whole) // self.unit)
        first = rank * units // ranks
        return whole[first * self.unit : max((rank + 1) * units // ranks, first + 1) * self.unit]


def sections(name: str, weights: Sequence[Weight]) -> list[Weight]:
    """The same weights, where a checkpoint holds them one below another as the tensor of that name."""
    ends = list(accumulate((weight.shape[0] for weight in weights), initial=0))
    return [
        replace(weight, name=name, shape=(ends[-1], *weight.shape[1:]), section=range(first, end))
        for weight, (first, end) in zip(weights, pairwise(ends), strict=True)
    ]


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
