"""What a layer is built with: its weights' source, the back end and the ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from plait.config.memory import MemoryPlan
from plait.config.quantization import LOAD_GROUP
from plait.config.spec import ModelSpec
from plait.ops.interface import Ops
from plait.ops.types import Matrix, Norm
from plait.state.ranks import Ranks
from plait.state.transfer import pinned

_SLICE_NUMBERS = 1 << 18  # of a matrix at a time on a CPU, where a second copy would take the same memory

Sizes = tuple[int, int]  # rows and columns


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
    bits: int | None = None  # that it is rounded to as it loads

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
    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None: ...

    def mapped(self, weight: Weight) -> Tensor | None:
        """The whole weight where it lies in its file, if it has one."""
        ...


@dataclass(frozen=True)
class Kit:
    spec: ModelSpec
    memory: MemoryPlan
    source: WeightSource
    ops: Ops
    ranks: Ranks
    device: torch.device
    pins_tables: bool = False  # lookup tables stay in host memory, where a GPU can read them

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.spec.dtype)
        return dtype

    @property
    def bits(self) -> int | None:
        """That the matrices of blocks are rounded to."""
        return self.spec.quantization.bits if self.spec.quantization else None

    @property
    def reduce(self) -> Callable[[Tensor], Tensor]:
        """Sums every rank's part. A collective is no op, so a tape pauses for it."""
        return self.ranks.reduce if self.ranks.count == 1 else partial(self.ops.pause, self.ranks.reduce)

    def heights(self, weights: Sequence[Weight]) -> list[int]:
        """The first axis of this rank's share of each."""
        return [rows.stop - rows.start for rows, *_ in (weight.share(self.ranks) for weight in weights)]

    def load(self, weights: Sequence[Weight], dtype: torch.dtype | None = None) -> Tensor:
        """This rank's shares of the weights, stacked along the first axis."""
        heights, rest = self.heights(weights), [axis.stop - axis.start for axis in weights[0].share(self.ranks)[1:]]
        stacked = torch.empty(sum(heights), *rest, dtype=dtype or self.dtype, device=self.device)
        for target, weight in zip(stacked.split(heights), weights, strict=True):
            self.fill(target, weight)
        return stacked

    def fill(self, target: Tensor, weight: Weight) -> None:
        self.source.fill(target, weight, weight.share(self.ranks))

    def table(self, weight: Weight) -> Tensor:
        """A lookup table, whole. A CPU reads it from its file, in the file's type."""
        if self.device.type == "cpu" and (mapped := self.source.mapped(weight)) is not None:
            return mapped
        if not self.pins_tables:
            return self.load([weight])
        table = pinned(math.prod(weight.shape) * self.dtype.itemsize).view(self.dtype).view(weight.shape)
        self.fill(table, weight)
        return table

    def matrix(
        self, weights: Sequence[Weight | int], bits: int | None = None, *, gated: bool = False, stack: int = 0
    ) -> Matrix:
        """The weights' rows, for ops alone to read, perhaps as a `stack` of equal matrices.

        A number stands for so many rows of zeros. Zeros also fill up a weight that is narrower than the others.
        """
        pieces = [own if isinstance(own, int) else replace(own, bits=bits) for own in weights]
        sizes = [(own, 0) if isinstance(own, int) else _sizes(own.share(self.ranks)) for own in pieces]
        height, width = sum(rows for rows, _ in sizes), max(columns for _, columns in sizes)
        shape = (stack, height // stack, width) if stack else (height, width)
        return self._packed(shape, self._slices(zip(pieces, sizes, strict=True), height, width), bits, gated)

    def pack(self, rows: Tensor, bits: int | None = None) -> Matrix:
        """Of a matrix that had to be rearranged after it was loaded."""
        return self._packed(rows.shape, iter([rows]), bits, False)

    def _slices(self, pieces: Iterable[tuple[Weight | int, Sizes]], height: int, width: int) -> Iterator[Tensor]:
        """The pieces' rows in slices of one height, wherever a piece ends."""
        step = max(_SLICE_NUMBERS // width, 1) if self.device.type == "cpu" else height
        part, done = torch.empty(0, width), 0
        for piece, (rows, columns) in pieces:
            first = 0
            while first < rows:
                if not (at := done % step):
                    part = torch.empty(min(step, height - done), width, dtype=self.dtype, device=self.device)
                count = min(rows - first, len(part) - at)
                if columns < width:
                    part[at : at + count] = 0
                if isinstance(piece, Weight):
                    top, inputs = piece.share(self.ranks)
                    share = slice(top.start + first, top.start + first + count), inputs
                    self.source.fill(part[at : at + count, :columns], piece, share)
                first, done = first + count, done + count
                if at + count == len(part):
                    yield part

    def _packed(self, shape: tuple[int, ...], slices: Iterator[Tensor], bits: int | None, gated: bool) -> Matrix:
        if bits is None or self.device.type == "meta":
            return self.ops.pack(shape, slices, gated)
        return self.ops.pack(shape, (self.ops.quantize(rows, bits, LOAD_GROUP) for rows in slices), gated)


def _sizes(share: tuple[slice, ...]) -> Sizes:
    rows, columns = share
    return rows.stop - rows.start, columns.stop - columns.start


@dataclass(frozen=True)
class Norms:
    """Loads a model's norms by name."""

    kit: Kit
    eps: float
    plus_one: bool = False  # they multiply by 1 + weight, a sum that 16 bits would round

    @classmethod
    def of(cls, kit: Kit, plus_one: bool = False) -> "Norms":
        return cls(kit, kit.spec.fields.positive("rms_norm_eps", default=1e-6), plus_one)

    def __call__(self, name: str, width: int | None = None) -> Norm:
        weight = Weight(f"{name}.weight", (width or self.kit.spec.hidden_size,), neutral=0 if self.plus_one else 1)
        if self.plus_one:
            return Norm(self.kit.load([weight], torch.float32).add_(1), self.eps)
        return Norm(self.kit.load([weight]), self.eps)
