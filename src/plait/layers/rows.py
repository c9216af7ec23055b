"""Brings several weights together as the rows of one matrix, a slice at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from plait.config.formats import Format
from plait.layers.weights import Weight, WeightSource
from plait.ops.reference.quantized import order_of
from plait.ops.types import Quantized
from plait.protocol.errors import ConfigError
from plait.state.ranks import Ranks

_SLICE_NUMBERS = 1 << 18  # of a matrix at a time on a CPU, where a second copy would take the same memory
_ROUNDED_NUMBERS = 1 << 26  # and on a GPU, of one that is rounded


class Rows:
    """A number among the pieces stands for so many rows of zeros. Zeros also fill up a weight that is narrower.

    Neither can happen to weights that a checkpoint has packed.
    """

    def __init__(self, pieces: Sequence[Weight | int], ranks: Ranks, matrices: int) -> None:
        self._pieces, self._ranks = pieces, ranks
        self._sizes = [(own, 0) if isinstance(own, int) else _sizes(own.share(ranks)) for own in pieces]
        self.height, self.width = sum(rows for rows, _ in self._sizes), max(columns for _, columns in self._sizes)
        self._weights = weights = [own for own in pieces if isinstance(own, Weight)]
        self.format, self._firsts = weights[0].format, weights[:: len(weights) // matrices]
        for index, weight in enumerate(weights):  # a stack's matrices may differ in their order, and in nothing else
            first = self._firsts[index * matrices // len(weights)]
            if weight.format != first.format or _unordered(first.format) != _unordered(self.format):
                raise ConfigError(
                    f"{weight.name} is quantized unlike {(weights[0] if first is weight else first).name}, and a "
                    "layer's experts must be alike; use another checkpoint."
                )

    def order(self, device: torch.device) -> Tensor | None:
        """As `Ops.pack` takes it."""
        forms = [own.format if own.format and own.format.order else None for own in self._firsts]
        if not any(forms):
            return None
        same = torch.arange(self.width, dtype=torch.int32, device=device)
        return torch.stack([order_of(form, device) if form else same for form in forms])

    def packed(self, source: WeightSource, dtype: torch.dtype) -> Iterator[Quantized]:
        return (rows for own in self._weights for rows in source.read(own, own.share(self._ranks), dtype))

    def rounded(self, plain: Iterator[Tensor], quantize: Callable[[Tensor], Quantized]) -> Iterator[Quantized]:
        """To the same numbers as on one rank: where ranks share a row that has one scale, its largest sets that."""
        if self._ranks.count == 1 or self._weights[0].split != 1 or self.format != Format("fp8"):
            yield from map(quantize, plain)
            return
        parts = list(plain)
        tops = self._ranks.gather(torch.cat([part.abs().amax(1, keepdim=True) for part in parts])).amax(0)
        for part, top in zip(parts, tops.split([len(part) for part in parts]), strict=True):
            rows = quantize(torch.cat([part, top], dim=1))
            yield replace(rows, codes=rows.codes[:, :-1], group=self.width, inputs=self.width)

    def plain(self, source: WeightSource, dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
        """In slices of one height, wherever a piece ends."""
        height, width = self.height, self.width
        numbers = _SLICE_NUMBERS if device.type == "cpu" else _ROUNDED_NUMBERS if self.format else height * width
        step = max(numbers // width, 1)
        part, done = torch.empty(0, width), 0
        for piece, (rows, columns) in zip(self._pieces, self._sizes, strict=True):
            first = 0
            while first < rows:
                if not (at := done % step):
                    part = torch.empty(min(step, height - done), width, dtype=dtype, device=device)
                count = min(rows - first, len(part) - at)
                if columns < width:
                    part[at : at + count] = 0
                if isinstance(piece, Weight):
                    top, inputs = piece.share(self._ranks)
                    share = slice(top.start + first, top.start + first + count), inputs
                    source.fill(part[at : at + count, :columns], piece, share)
                first, done = first + count, done + count
                if at + count == len(part):
                    yield part


def _unordered(form: Format | None) -> Format | None:
    return form and replace(form, order=None)


def _sizes(share: tuple[slice, ...]) -> tuple[int, int]:
    rows, columns = share
    return rows.stop - rows.start, columns.stop - columns.start
