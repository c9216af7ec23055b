"""What a layer is built with: its weights' source, the back end and the ranks."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from plait.config.formats import Format
from plait.config.memory import MemoryPlan, Place
from plait.config.spec import ModelSpec
from plait.layers.rows import Rows
from plait.layers.weights import Weight, WeightSource
from plait.ops.interface import Ops
from plait.ops.types import Matrix, Norm, Quantized
from plait.protocol.errors import ConfigError
from plait.state.ranks import ALONE, Ranks
from plait.state.transfer import pinned

Role = Literal["block", "head", "small"]  # of a matrix; the last are never rounded at load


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
        """Sums every rank's part."""
        return self.together(self.ranks.reduce)

    def together(self, work: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For what only ranks need to do to a tensor: it is no op, so a tape pauses for it. One alone skips it."""
        return (lambda x, *_: x) if self.ranks is ALONE else partial(self.ops.pause, work)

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

    def pass_over(self, weight: Weight) -> None:
        """Another rank has all of it. It is still asked for, so that the checkpoint is known to hold it."""
        nothing = slice(0, 0), *(slice(0, size) for size in weight.shape[1:])
        self.source.fill(torch.empty(0, *weight.shape[1:], dtype=self.dtype, device=self.device), weight, nothing)

    def table(self, weight: Weight) -> Tensor:
        """A lookup table that is not split. A CPU reads it from its file, in the file's type."""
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
        ones = torch.ones(2, share.stop - share.start, dtype=torch.float32, device=self.device)
        scales = self.scales.setdefault(place, ones)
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

    def _share_format(self, weight: Weight, role: Role) -> Format | None:
        form = self.format_of(weight.name, role)
        if form is None or weight.split != 1 or self.source.formats is None:
            return form
        return replace(form, order=None if weight.order else form.order).from_input(weight.share(self.ranks)[1].start)

    def matrix(
        self, weights: Sequence[Weight | int], role: Role = "small", *, gated: bool = False, stack: int = 0
    ) -> Matrix:
        """The weights' `Rows`, for ops alone to read, perhaps as a `stack` of equal matrices."""
        pieces = [w if isinstance(w, int) else replace(w, format=self._share_format(w, role)) for w in weights]
        rows = Rows(pieces, self.ranks, stack or 1)
        shape = (stack, rows.height // stack, rows.width) if stack else (rows.height, rows.width)
        plain = rows.plain(self.source, self.dtype, self.device)
        slices: Iterable[Tensor | Quantized] = plain
        if rows.format and self.source.formats is not None:
            slices = rows.packed(self.source, self.dtype)
        elif (form := rows.format) and self.device.type != "meta":
            slices = rows.rounded(plain, lambda part: self.ops.quantize(part, form))
        if self.device.type == "meta":  # a survey only wants to be asked
            deque(slices, 0)
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return self.ops.pack(shape, slices, gated, rows.order(self.device))

    def pack(self, rows: Tensor) -> Matrix:
        """Of a matrix that had to be rearranged after it was loaded."""
        return self.ops.pack(rows.shape, [rows], False)


@dataclass(frozen=True)
class Norms:
    """Loads a model's norms by name."""

    kit: Kit
    eps: float
    plus_one: bool = False  # they multiply by 1 + weight, a sum that 16 bits would round

    @classmethod
    def of(cls, kit: Kit, plus_one: bool = False) -> "Norms":
        return cls(kit, kit.spec.fields.positive("rms_norm_eps", default=1e-6), plus_one)

    def __call__(self, name: str, width: int | None = None, unit: int | None = None) -> Norm:
        """With a `unit`, ranks split its weight."""
        weight = Weight(f"{name}.weight", (width or self.kit.spec.hidden_size,), neutral=0 if self.plus_one else 1)
        weight = replace(weight, split=0, unit=unit) if unit else weight
        if self.plus_one:
            return Norm(self.kit.load([weight], torch.float32).add_(1), self.eps)
        return Norm(self.kit.load([weight]), self.eps)
