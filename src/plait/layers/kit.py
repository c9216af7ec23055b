"""What a layer is built with: its weights' source, the back end and the ranks."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Protocol

import torch
from torch import Tensor

from plait.config.formats import Format
from plait.config.memory import MemoryPlan, Place
from plait.config.spec import ModelSpec
from plait.ops.interface import Ops
from plait.ops.reference.quantized import order_of
from plait.ops.types import Matrix, Norm, Quantized
from plait.protocol.errors import ConfigError
from plait.state.ranks import Ranks
from plait.state.transfer import pinned

_SLICE_NUMBERS = 1 << 18  # of a matrix at a time on a CPU, where a second copy would take the same memory
_ROUNDED_NUMBERS = 1 << 26  # and on a GPU, of one that is rounded

Sizes = tuple[int, int]  # rows and columns
Role = Literal["block", "head", "small"]  # of a matrix; the last are never rounded at load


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


@dataclass(frozen=True)
class Kit:
    spec: ModelSpec
    memory: MemoryPlan
    source: WeightSource
    ops: Ops
    ranks: Ranks
    device: torch.device
    pins_tables: bool = False  # lookup tables stay in host memory, where a GPU can read them
    scales: dict[Place, Tensor] = field(default_factory=dict)  # of an FP8 cache; a drafter's kit has its target's

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.spec.dtype)
        return dtype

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

    def cache_scales(self, place: Place, heads: int, attention: str | None = None) -> Tensor | None:
        """`Attend.scales`. The layer that stores there gives its name; those that only read get the same tensor."""
        if not self.spec.fp8_cache:
            return None
        [share] = Weight("", (heads,), 0).share(self.ranks)
        scales = self.scales.setdefault(place, torch.ones(2, share.stop - share.start, device=self.device))
        for target, plane in zip(scales, "kv", strict=True):
            if attention and (own := self.source.cache_scale(attention, plane)) is not None:
                if len(own) not in (1, heads) or not (own.isfinite() & (own > 0)).all():
                    raise ConfigError(
                        f"The cache's {plane}_scale of {attention} must be one positive number, or one for each of "
                        f"{heads} heads; leave out kv_cache_dtype, or use another checkpoint."
                    )
                target.copy_(own.expand(heads)[share])
        return scales

    def format_of(self, name: str, role: Role = "block") -> Format | None:
        if self.source.formats is not None:
            return self.source.formats.get(name)
        if not (quantization := self.spec.quantization) or role == "small":
            return None
        return quantization.head_format if role == "head" else quantization.format_of(name)

    def matrix(
        self, weights: Sequence[Weight | int], role: Role = "small", *, gated: bool = False, stack: int = 0
    ) -> Matrix:
        """The weights' rows, for ops alone to read, perhaps as a `stack` of equal matrices.

        A number stands for so many rows of zeros. Zeros also fill up a weight that is narrower than the others. Neither
        can happen to weights that a checkpoint has packed.
        """
        pieces = [
            own if isinstance(own, int) else replace(own, format=self.format_of(own.name, role)) for own in weights
        ]
        sizes = [(own, 0) if isinstance(own, int) else _sizes(own.share(self.ranks)) for own in pieces]
        height, width = sum(rows for rows, _ in sizes), max(columns for _, columns in sizes)
        shape = (stack, height // stack, width) if stack else (height, width)
        named = [own for own in pieces if isinstance(own, Weight)]
        form, order = named[0].format, self._common_order(named, stack or 1, width)
        plain = self._slices(zip(pieces, sizes, strict=True), height, width, form is not None)
        slices: Iterable[Tensor | Quantized] = plain
        if form and self.source.formats is not None:
            slices = (rows for own in named for rows in self.source.read(own, own.share(self.ranks), self.dtype))
        elif form and self.device.type != "meta":
            slices = (self.ops.quantize(rows, form) for rows in plain)
        if self.device.type == "meta":
            deque(slices, 0)
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return self.ops.pack(shape, slices, gated, order)

    def pack(self, rows: Tensor) -> Matrix:
        """Of a matrix that had to be rearranged after it was loaded."""
        return self.ops.pack(rows.shape, [rows], False)

    def _common_order(self, weights: Sequence[Weight], matrices: int, inputs: int) -> Tensor | None:
        """A stack's matrices may differ in the order of their inputs, and in nothing else."""
        firsts = weights[:: len(weights) // matrices]
        for index, weight in enumerate(weights):
            first = firsts[index * matrices // len(weights)]
            if weight.format != first.format or _unordered(first.format) != _unordered(weights[0].format):
                raise ConfigError(
                    f"{weight.name} is quantized unlike {(weights[0] if first is weight else first).name}, and a "
                    "layer's experts must be alike; use another checkpoint."
                )
        if self.device.type == "meta" or not any(own.format and own.format.order for own in firsts):
            return None
        same = torch.arange(inputs, dtype=torch.int32, device=self.device)
        return torch.stack(
            [order_of(own.format, self.device) if own.format and own.format.order else same for own in firsts]
        )

    def _slices(
        self, pieces: Iterable[tuple[Weight | int, Sizes]], height: int, width: int, rounded: bool
    ) -> Iterator[Tensor]:
        """The pieces' rows in slices of one height, wherever a piece ends."""
        numbers = _SLICE_NUMBERS if self.device.type == "cpu" else _ROUNDED_NUMBERS if rounded else height * width
        step = max(numbers // width, 1)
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


def _unordered(form: Format | None) -> Format | None:
    return form and replace(form, order=None)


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
