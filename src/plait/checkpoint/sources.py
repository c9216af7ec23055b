"""Where a model's weights come from: nowhere (to survey them), a random generator, or files."""

import math
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from plait.checkpoint.contents import Contents
from plait.checkpoint.files import FLOATS, INTEGERS, Slice, StoredTensor, mismatched
from plait.checkpoint.packed import Share
from plait.checkpoint.packings import PARTS
from plait.checkpoint.reader import streamed
from plait.config.formats import PADDING, Format
from plait.config.logs import Meter
from plait.layers.weights import Weight
from plait.ops.reference.quantized import dequantize, order_of
from plait.ops.types import Quantized
from plait.protocol.errors import ConfigError

_SLICE_ELEMENTS = 1 << 26
_MAPPED_ELEMENTS = 1 << 19  # at a time, since a file's pages count as the process's memory while they are mapped
_PACKED_ELEMENTS = 1 << 23  # more, since some are stored transposed, where any slice touches all pages

Fill = tuple[Weight, Share]
_Rows = TypeVar("_Rows", Tensor, Quantized)


class _Fileless:
    formats: Mapping[str, Format] | None = None

    def read(self, weight: Weight, share: Share, dtype: torch.dtype) -> Iterator[Quantized]:
        return iter(())

    def mapped(self, weight: Weight) -> None:
        return None

    def cache_scale(self, attention: str, plane: str) -> None:
        return None


class Survey(_Fileless):
    """Records what a model asks for, so that it can be checked before anything is allocated."""

    def __init__(self, formats: Mapping[str, Format] | None = None) -> None:
        self.formats = formats
        self.weights: dict[str, Weight] = {}
        self.fills: list[Fill] = []  # in order
        self.bytes = 0
        self.table_bytes = 0  # of lookup tables, which `bytes` leaves out
        self.padding_bytes = 0  # that packed rows take beyond it on a GPU, with their factors

    def fill(self, target: Tensor, weight: Weight, share: Share) -> None:
        self._note(weight, share, target.dtype)

    def read(self, weight: Weight, share: Share, dtype: torch.dtype) -> Iterator[Quantized]:
        self._note(weight, share, dtype)
        return iter(())

    def _note(self, weight: Weight, share: Share, dtype: torch.dtype) -> None:
        self.weights[weight.name] = weight
        self.fills.append((weight, share))
        size = int(_count(share) * (weight.format.weight_bytes if weight.format else dtype.itemsize))
        if weight.format:
            rows, columns = (axis.stop - axis.start for axis in share)
            self.padding_bytes += int(rows * (-columns % PADDING * weight.format.weight_bytes + 4))
        if weight.lookup:
            self.table_bytes += size
        else:
            self.bytes += size

    def check(self, contents: Contents, unused: str) -> None:
        """A weight left unfilled or a tensor with no place would mean serving nonsense."""
        stored, packed = contents.plain, contents.packed or {}
        orderings = {name for name, weight in self.weights.items() if weight.ordering}
        if cast := next((name for name in orderings if name in stored and stored[name].dtype not in INTEGERS), None):
            raise ConfigError(f"{cast} holds token ids, but as {stored[cast].dtype}; use the published checkpoint.")
        used = [name for name in stored if name in self.weights or not re.fullmatch(unused, PARTS.sub(".weight", name))]
        narrow = [name for name in used if name not in orderings and stored[name].dtype not in FLOATS]
        if narrow and (contents.packed is None or narrow[0] in self.weights):
            raise mismatched(f"{narrow[0]} is quantized as {stored[narrow[0]].dtype}, and the config does not say how")
        if missing := [name for name in self.weights if name not in stored and name not in packed]:
            raise mismatched(f"The checkpoint lacks {some_names(missing)}")
        if spare := [name for name in used if name not in self.weights or name in packed]:
            raise mismatched(f"The model has no place for the checkpoint's {some_names(spare)}")
        for name in used:
            if stored[name].shape != (shape := self.weights[name].shape):
                raise mismatched(f"{name} is {stored[name].shape} where the config implies {shape}")

    @property
    def widened(self) -> list[str]:
        """Weights that are stored quantized, but that their ops read only as plain numbers."""
        return [name for name, weight in self.weights.items() if name in (self.formats or ()) and not weight.format]

    def twins(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """By weight's name, the tensor that a tied model takes for its copy."""
        return {
            name: stored[weight.twin] for name, weight in self.weights.items() if weight.twin and weight.twin in stored
        }


class RandomWeights(_Fileless):
    """Made where they are used, and the same at every start."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def fill(self, target: Tensor, weight: Weight, share: Share) -> None:
        if weight.neutral is not None:
            target.fill_(weight.neutral)
        elif weight.ordering:
            torch.randperm(len(target), generator=self._generator, out=target)
        elif target.device.type == self._generator.device.type:
            target.normal_(0, weight.deviation, generator=self._generator)
        else:  # a table in host memory, which a GPU fills far sooner
            for part in target.view(-1).split(_SLICE_ELEMENTS):
                part.copy_(
                    torch.empty_like(part, device=self._generator.device).normal_(
                        0, weight.deviation, generator=self._generator
                    )
                )


class FileWeights:
    def __init__(self, contents: Contents, wanted: Sequence[Fill] = (), through: torch.device | None = None) -> None:
        """Progress is a share of the `wanted` fills. If those go `through` a device, they are read ahead, in order."""
        self._stored, self._packed, self._through = contents.plain, contents.packed or {}, through
        self.formats: Mapping[str, Format] | None = contents.formats
        self._cache_scales = contents.cache_scales
        self._meter = Meter("Reading weights", sum(_count(share) for _, share in wanted))
        self._due = deque(wanted if through else ())
        self._ahead = self._read(chain.from_iterable(self._slices(*fill) for fill in wanted))

    def fill(self, target: Tensor, weight: Weight, share: Share) -> None:
        parts: Iterator[Tensor]
        if weight.name in self._packed:
            parts = (
                _widened(rows, self._packed[weight.name].format) for rows in self.read(weight, share, target.dtype)
            )
        else:
            parts = (_picked(rows, weight, share) for rows in self._entries(weight, share))
        done = 0
        for rows in parts:
            target[done : (done := done + len(rows))].copy_(rows)

    def read(self, weight: Weight, share: Share, dtype: torch.dtype) -> Iterator[Quantized]:
        packed, entries = self._packed[weight.name], self._entries(weight, share)
        for part in self._parts(weight, share):
            yield _picked(packed.assemble(entries, part, dtype), weight, share)
        next(entries, None)

    def mapped(self, weight: Weight) -> Tensor | None:
        if weight.name in self._packed:
            return None
        self._meter.advance(math.prod(weight.shape))
        return self._stored[weight.name].mapped()

    def cache_scale(self, attention: str, plane: str) -> Tensor | None:
        return self._cache_scales.get((attention, plane))

    def views(self) -> dict[str, Tensor]:
        """Every tensor where it lies in its file."""
        opened: Callable[[Path], Any] = cache(lambda path: safe_open(path, framework="pt"))  # which knows more types
        return {name: own.part(opened(own.path).get_tensor(own.name)) for name, own in self._stored.items()}

    def same_values(self, first: StoredTensor, second: StoredTensor, rows: slice) -> bool:
        if first is second or first.shape != second.shape or second.dtype not in FLOATS:
            return first is second
        indices = self._cut((rows,), first.shape, _MAPPED_ELEMENTS)
        with closing(self._read((stored, index) for index in indices for stored in (first, second))) as both:
            return all(torch.equal(rows, next(both)) for rows in both)

    def _entries(self, weight: Weight, share: Share) -> Iterator[Tensor]:
        """Each of its `_slices`."""
        due = self._due and self._due[0] == (weight, share) and self._due.popleft()
        for own in self._slices(weight, share):
            yield next(self._ahead) if due else _mapped_rows(own).to(device=self._through)
        self._meter.advance(_count(share))
        if not self._due:
            self._ahead.close()

    def _read(self, slices: Iterable[Slice]) -> Generator[Tensor, None, None]:
        return streamed(slices, self._through) if self._through else (_mapped_rows(own) for own in slices)

    def _slices(self, weight: Weight, share: Share) -> Iterator[Slice]:
        for part in self._parts(weight, share):
            packed = self._packed.get(weight.name)
            yield from packed.slices(part) if packed else [(self._stored[weight.name], part)]

    def _parts(self, weight: Weight, share: Share) -> Iterable[Share]:
        if _reorders_rows(weight):
            rows = weight.section or range(weight.shape[0])
            return [(slice(rows.start, rows.stop), *share[1:])]
        return self._cut(share, weight.shape, _PACKED_ELEMENTS if weight.name in self._packed else _MAPPED_ELEMENTS)

    def _cut(self, share: Share, shape: tuple[int, ...], mapped: int) -> Iterator[Share]:
        rows, step = share[0], max(1, (_SLICE_ELEMENTS if self._through else mapped) // math.prod(shape[1:]))
        return (
            (slice(first, min(first + step, rows.stop)), *share[1:]) for first in range(rows.start, rows.stop, step)
        )


def _count(share: Share) -> int:
    return math.prod(axis.stop - axis.start for axis in share)


def _reorders_rows(weight: Weight) -> bool:
    """A share of them then lies all over the tensor. Ordered columns are those of the weight's own format."""
    return weight.order is not None and weight.split == 0


def _picked(rows: _Rows, weight: Weight, share: Share) -> _Rows:
    if not _reorders_rows(weight):
        return rows
    top = weight.section.start if weight.section else 0
    return rows[np.frombuffer(weight.order or b"", np.int32)[share[0].start - top : share[0].stop - top].tolist()]


def _widened(rows: Quantized, form: Format) -> Tensor:
    order = order_of(form, rows.codes.device).expand(len(rows), -1) if form.order else None
    return dequantize(replace(rows, order=order))


def _mapped_rows(own: Slice) -> Tensor:
    """Its pages go when the result does."""
    return own[0].mapped()[own[1]]


def some_names(names: list[str]) -> str:
    more = f" and {len(names) - 3} more tensors" if len(names) > 3 else ""
    return ", ".join(repr(name[:200]) for name in names[:3]) + more
