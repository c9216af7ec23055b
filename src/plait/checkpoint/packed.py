"""A quantized weight, as the several tensors that hold it, and how a part of it is read from those."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.checkpoint.files import Slice, StoredTensor, damaged
from plait.config.formats import Format
from plait.ops.reference.quantized import from_fp8, order_of, paired, two_levels
from plait.ops.types import Quantized

Share = tuple[slice, ...]


@dataclass(frozen=True)
class Plane:
    """A grid of values that is laid over the weight. Pairs are for its rows and for its columns."""

    tensor: StoredTensor
    cell: tuple[int, int]  # the weights that one value covers
    packing: tuple[int, int] = (1, 1)  # the values in one of the tensor's entries
    decode: Callable[[Tensor], Tensor] = lambda entries: entries
    above: int = 0  # rows of another weight that the grid covers first

    def _moved(self, share: Share) -> Share:
        return slice(share[0].start + self.above, share[0].stop + self.above), share[1]

    def index(self, share: Share) -> Share:
        share = self._moved(share)
        spans = (cell * packed for cell, packed in zip(self.cell, self.packing, strict=True))
        return tuple(slice(own.start // span, -(-own.stop // span)) for own, span in zip(share, spans, strict=True))

    def values(self, entries: Tensor, share: Share) -> Tensor:
        """From the entries at `index(share)`: a row for each of the weight's, and a column for each cell."""
        (rows, columns), (height, width) = self._moved(share), self.cell
        top, left = (own.start * packed for own, packed in zip(self.index(share), self.packing, strict=True))
        values = self.decode(entries)[:, columns.start // width - left : -(-columns.stop // width) - left]
        if height == 1:
            return values[rows.start - top : rows.stop - top]
        return values[torch.arange(rows.start, rows.stop, device=values.device) // height - top]


@dataclass(frozen=True)
class PackedTensor:
    shape: tuple[int, ...]
    format: Format
    planes: Mapping[str, Plane]  # "codes" and "scales", and perhaps "zeros" and "factors"

    def slices(self, share: Share) -> Iterator[Slice]:
        return ((plane.tensor, plane.index(own)) for _, plane, own in self._shares(share))

    def assemble(self, entries: Iterator[Tensor], share: Share, dtype: torch.dtype) -> Quantized:
        """`entries` gives the `slices` in turn. Columns that have an order are counted in that."""
        found = {name: plane.values(next(entries), own) for name, plane, own in self._shares(share)}
        columns, form = share[1], self.format.from_input(share[1].start)
        if form.group != (whole := self.format.group):
            cells = torch.arange(columns.start, columns.stop, form.group, device=found["codes"].device) // whole
            found |= {
                name: found[name][:, cells - columns.start // whole] for name in found.keys() & {"scales", "zeros"}
            }
        codes, scales, inputs = found["codes"], found["scales"], columns.stop - columns.start
        for name in found.keys() & {"scales", "factors"}:
            if not (from_fp8(own) if (own := found[name]).dtype == torch.uint8 else own).isfinite().all():
                raise damaged(self.planes[name].tensor.path, f"{self.planes[name].tensor.name} gives no finite scales")
        if form.order:
            codes = codes.index_select(1, order_of(form, codes.device)[columns])
        if form.code == "fp4" and scales.dtype == torch.uint8:
            scales, factors = scales.view(torch.float8_e4m3fn), found["factors"]
        else:
            scales, factors = two_levels(scales, form.code)
        codes, zeros = paired(codes) if form.bits == 4 else codes, found.get("zeros")
        return Quantized(codes, scales, zeros, factors, form.code, min(form.group or inputs, inputs), inputs, dtype)

    def _shares(self, share: Share) -> Iterator[tuple[str, Plane, Share]]:
        """The codes of a run of ordered columns lie all over their rows."""
        for name, plane in self.planes.items():
            scattered = name == "codes" and self.format.order
            yield name, plane, (share[0], slice(0, self.shape[1])) if scattered else share
