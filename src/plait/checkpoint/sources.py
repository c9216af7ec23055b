"""Where a model's weights come from: nowhere (to survey them), a random generator, or files."""

import errno
import math
import mmap
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from plait.checkpoint.files import FLOATS, INTEGERS, Slice, StoredTensor, damaged
from plait.checkpoint.reader import streamed
from plait.config.logs import Meter
from plait.config.quantization import rounded_bytes
from plait.layers.kit import Weight
from plait.protocol.errors import ConfigError

_SLICE_ELEMENTS = 1 << 26
_MAPPED_ELEMENTS = 1 << 19  # at a time, since a file's pages count as the process's memory while they are mapped

Fill = tuple[Weight, tuple[slice, ...]]


class Survey:
    """Records what a model asks for, so that it can be checked before anything is allocated."""

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}
        self.fills: list[Fill] = []  # in order
        self.bytes = 0
        self.table_bytes = 0  # of lookup tables, which `bytes` leaves out

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
        self.weights[weight.name] = weight
        self.fills.append((weight, share))
        if weight.lookup:
            self.table_bytes += target.nbytes
        else:
            self.bytes += int(target.numel() * rounded_bytes(weight.bits)) if weight.bits else target.nbytes

    def mapped(self, weight: Weight) -> None:
        return None

    def check(self, stored: Mapping[str, StoredTensor], unused: str) -> None:
        """A weight left unfilled or a tensor with no place would mean serving nonsense."""
        way_out = "check that config.json and the weights belong together and are complete"
        orderings = {name for name, weight in self.weights.items() if weight.ordering}
        if cast := next((name for name in orderings if name in stored and stored[name].dtype not in INTEGERS), None):
            raise ConfigError(f"{cast} holds token ids, but as {stored[cast].dtype}; use the published checkpoint.")
        numbers = (name for name in stored if name not in orderings and not re.fullmatch(unused, name))
        if packed := next((name for name in numbers if stored[name].dtype not in FLOATS), None):
            raise ConfigError(f"{packed} is quantized as {stored[packed].dtype}; use the model's 16-bit release.")
        if missing := [name for name in self.weights if name not in stored]:
            raise ConfigError(f"The checkpoint lacks {some_names(missing)}; {way_out}.")
        if spare := [name for name in stored if name not in self.weights and not re.fullmatch(unused, name)]:
            raise ConfigError(f"The model has no place for the checkpoint's {some_names(spare)}; {way_out}.")
        for name, weight in self.weights.items():
            if stored[name].shape != weight.shape:
                raise ConfigError(f"{name} is {stored[name].shape} where the config implies {weight.shape}; {way_out}.")

    def twins(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """By weight's name, the tensor that a tied model takes for its copy."""
        return {
            name: stored[weight.twin] for name, weight in self.weights.items() if weight.twin and weight.twin in stored
        }


class RandomWeights:
    """Made where they are used, and the same at every start."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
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

    def mapped(self, weight: Weight) -> None:
        return None


class FileWeights:
    def __init__(
        self, stored: Mapping[str, StoredTensor], wanted: Sequence[Fill] = (), through: torch.device | None = None
    ) -> None:
        """Progress is a share of the `wanted` fills. If those go `through` a device, they are read ahead, in order."""
        self._stored, self._through = stored, through
        total = sum(math.prod(axis.stop - axis.start for axis in share) for _, share in wanted)
        self._meter = Meter("Reading weights", total)
        self._due = deque(wanted if through else ())
        self._ahead = self._read(
            chain.from_iterable(self._slices(stored[weight.name], share) for weight, share in wanted)
        )

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
        due, done = self._due and self._due[0] == (weight, share) and self._due.popleft(), 0
        for own in self._slices(self._stored[weight.name], share):
            rows = next(self._ahead) if due else _mapped_rows(own)
            target[done : (done := done + len(rows))].copy_(rows)
            self._meter.advance(rows.numel())
        if not self._due:
            self._ahead.close()

    def mapped(self, weight: Weight) -> Tensor:
        self._meter.advance(math.prod(weight.shape))
        return _mapped(self._stored[weight.name])

    def views(self) -> dict[str, Tensor]:
        """Every tensor where it lies in its file."""
        opened: Callable[[Path], Any] = cache(lambda path: safe_open(path, framework="pt"))  # which knows more types
        return {name: own.part(opened(own.path).get_tensor(own.name)) for name, own in self._stored.items()}

    def same_values(self, first: StoredTensor, second: StoredTensor) -> bool:
        if first is second or first.shape != second.shape or second.dtype not in FLOATS:
            return first is second
        indices = (index for _, index in self._slices(first, (slice(0, first.shape[0]),)))
        with closing(self._read((stored, index) for index in indices for stored in (first, second))) as both:
            return all(torch.equal(rows, next(both)) for rows in both)

    def _read(self, slices: Iterable[Slice]) -> Generator[Tensor, None, None]:
        return streamed(slices, self._through) if self._through else (_mapped_rows(own) for own in slices)

    def _slices(self, stored: StoredTensor, share: tuple[slice, ...]) -> Iterator[Slice]:
        rows, numbers = share[0], _SLICE_ELEMENTS if self._through else _MAPPED_ELEMENTS
        step = max(1, numbers // math.prod(stored.shape[1:]))
        for first in range(rows.start, rows.stop, step):
            yield stored, (slice(first, min(first + step, rows.stop)), *share[1:])


def _mapped_rows(own: Slice) -> Tensor:
    """Its pages go when the result does."""
    return _mapped(own[0])[own[1]]


def _mapped(stored: StoredTensor) -> Tensor:
    """A view of the file, of which nothing has been read yet. The whole file might be too large to map."""
    dtype, skipped = (FLOATS | INTEGERS)[stored.dtype], stored.offset % mmap.ALLOCATIONGRANULARITY
    size = skipped + math.prod(stored.file_shape) * dtype.itemsize
    try:
        with stored.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=stored.offset - skipped)
    except (OSError, ValueError) as error:
        raise MemoryError() if getattr(error, "errno", 0) == errno.ENOMEM else damaged(stored.path, error) from None
    return stored.part(torch.frombuffer(memory, dtype=dtype, offset=skipped).view(stored.file_shape))


def some_names(names: list[str]) -> str:
    more = f" and {len(names) - 3} more tensors" if len(names) > 3 else ""
    return ", ".join(repr(name[:200]) for name in names[:3]) + more
