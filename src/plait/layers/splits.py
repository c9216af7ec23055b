"""Where ranks cut a block's inner width, and how their columns of a result come together again."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.config.formats import SMALLEST_GROUP
from plait.layers.kit import Kit
from plait.layers.weights import Weight

_UNITS = (64, 32, SMALLEST_GROUP)  # kernels are fastest at multiples of the first
_UNEVEN = 1.05  # the largest share over the mean, up to which a coarser unit is better


@dataclass(frozen=True)
class Cut:
    """As in `Weight`."""

    unit: int = 1
    order: bytes | None = None


def cut_of(kit: Kit, width: int, reader: str | None = None) -> Cut:
    """Between the groups of scales of the `reader`, the weight whose inputs these are, if that is nearly even.

    Under an activation order a group's inputs lie anywhere, so the width is taken in that order.
    """
    if (ranks := kit.ranks.count) == 1:
        return Cut()
    form = kit.format_of(reader) if reader else None
    group = form.group if form else 0
    units = [unit for unit in (group, *_UNITS) if unit and -(-width // unit) >= ranks]

    def cost(unit: int) -> tuple[float, bool, bool]:
        largest = -(-width // (unit * ranks)) * unit
        return max(largest, _UNEVEN * width / ranks), unit != group, largest * ranks != width

    unit = group if group in units and _rounds(kit) else min(units, key=cost, default=1)
    return Cut(unit, form.order if form and unit > 1 else None)


def can_cut_inputs(kit: Kit, weight: Weight) -> bool:
    """Whether each rank can have its columns of the weight, with the numbers that one rank would have."""
    if kit.ranks.count == 1 or not (form := kit.format_of(weight.name)) or not form.group:
        return True
    step = form.group if _rounds(kit) else SMALLEST_GROUP  # a stored group can become several
    return form.order == weight.order and all(span.start % step == 0 for span in weight.spans(kit.ranks.count))


def _rounds(kit: Kit) -> bool:
    """Weights that are rounded at load get one rank's numbers only in whole groups."""
    return bool(kit.spec.quantization and kit.spec.quantization.at_load)


class SideBySide:
    """From this rank's columns of a result to all of them. They are those of the axis that the weight splits."""

    def __init__(self, kit: Kit, weight: Weight) -> None:
        self._ranks, self._widths = kit.ranks, [len(span) for span in weight.spans(kit.ranks.count)]
        self._together = kit.together(self._gather)

    def __call__(self, part: Tensor) -> Tensor:
        return self._together(part)

    def _gather(self, part: Tensor) -> Tensor:
        missing = max(self._widths) - part.shape[1]
        parts = self._ranks.gather(pad(part, (0, missing)) if missing else part)
        if len(set(self._widths)) == 1:
            return parts.transpose(0, 1).flatten(1)  # of one row, a view
        return torch.cat([own[:, :width] for own, width in zip(parts, self._widths, strict=True)], dim=1)
