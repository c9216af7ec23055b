"""What a layer is built with: its weights' source, the back end and the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from plait.config.memory import MemoryPlan
from plait.config.spec import ModelSpec
from plait.ops.interface import Ops
from plait.ops.types import Norm
from plait.state.ranks import Ranks


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensor, and how ranks share it."""

    name: str
    shape: tuple[int, ...]
    split: int | None = None  # the axis that is divided; None: every rank has a copy
    unit: int = 1  # entries of that axis that stay together; with fewer units than ranks, units are copied
    is_scale: bool = False  # random weights make it one

    def share(self, ranks: Ranks) -> tuple[slice, ...]:
        """This rank's part."""
        index = [slice(0, size) for size in self.shape]
        if self.split is not None:
            units = self.shape[self.split] // self.unit
            first = ranks.index * units // ranks.count
            end = max((ranks.index + 1) * units // ranks.count, first + 1)
            index[self.split] = slice(first * self.unit, end * self.unit)
        return tuple(index)


class WeightSource(Protocol):
    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None: ...


@dataclass(frozen=True)
class Kit:
    spec: ModelSpec
    memory: MemoryPlan
    source: WeightSource
    ops: Ops
    ranks: Ranks
    device: torch.device

    def load(self, weights: Sequence[Weight]) -> Tensor:
        """This rank's shares of the weights, stacked along the first axis."""
        shares = [weight.share(self.ranks) for weight in weights]
        heights = [share[0].stop - share[0].start for share in shares]
        rest = [axis.stop - axis.start for axis in shares[0][1:]]
        stacked = torch.empty(sum(heights), *rest, dtype=getattr(torch, self.spec.dtype), device=self.device)
        for target, weight, share in zip(stacked.split(heights), weights, shares, strict=True):
            self.source.fill(target, weight, share)
        return stacked

    def matrix(self, weights: Sequence[Weight]) -> Tensor:
        """Weights that only `linear` will read."""
        return self.ops.pack(self.load(weights))

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.load([Weight(f"{name}.weight", (width,), is_scale=True)]), eps)
