"""Where a model's weights come from: nowhere (to survey them), a random generator, or files."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from plait.checkpoint.files import StoredTensor
from plait.config.logs import Meter
from plait.layers.kit import Weight
from plait.protocol.errors import ConfigError

_SLICE_ELEMENTS = 1 << 26
_FLOATS = ("F64", "F32", "F16", "BF16")
_INTEGERS = ("I64", "I32")


class Survey:
    """Records what a model asks for, so that it can be checked before anything is allocated."""

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}
        self.bytes = 0
        self.table_bytes = 0  # of lookup tables, which `bytes` leaves out

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
        self.weights[weight.name] = weight
        if weight.lookup:
            self.table_bytes += target.nbytes
        else:
            self.bytes += target.nbytes

    def mapped(self, weight: Weight) -> None:
        return None

    def check(self, stored: Mapping[str, StoredTensor], unused: str) -> None:
        """A weight left unfilled or a tensor with no place would mean serving nonsense."""
        way_out = "check that config.json and the weights belong together and are complete"
        orderings = {name for name, weight in self.weights.items() if weight.ordering}
        if cast := next((name for name in orderings if name in stored and stored[name].dtype not in _INTEGERS), None):
            raise ConfigError(f"{cast} holds token ids, but as {stored[cast].dtype}; use the published checkpoint.")
        numbers = (name for name in stored if name not in orderings and not re.fullmatch(unused, name))
        if packed := next((name for name in numbers if stored[name].dtype not in _FLOATS), None):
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
    """A file's pages stay in memory while it is open, so it is opened anew after each slice's worth of numbers."""

    def __init__(self, stored: Mapping[str, StoredTensor], wanted: Iterable[Weight] = ()) -> None:
        """Progress is logged as a share of the `wanted` weights."""
        self._stored = stored
        self._meter = Meter("Reading weights", sum(math.prod(weight.shape) for weight in wanted))
        self._files: dict[Path, Any] = {}
        self._touched = 0

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
        rows, step = share[0], max(1, _SLICE_ELEMENTS // math.prod(weight.shape[1:]))
        for first, part in zip(range(rows.start, rows.stop, step), target.split(step), strict=True):
            part.copy_(self._rows(self._stored[weight.name], first, first + len(part))[(slice(None), *share[1:])])
            self._meter.advance(part.numel())

    def mapped(self, weight: Weight) -> Tensor:
        self._meter.advance(math.prod(weight.shape))
        return FileWeights({})._whole(self._stored[weight.name])  # a mapping of its own keeps no other tensor's pages

    def views(self) -> dict[str, Tensor]:
        """Every tensor where it lies in its file."""
        return {name: self._whole(stored) for name, stored in self._stored.items()}

    def same_values(self, first: StoredTensor, second: StoredTensor) -> bool:
        step = max(1, _SLICE_ELEMENTS // first.shape[1])
        return first is second or all(
            torch.equal(*(self._rows(stored, start, start + step) for stored in (first, second)))
            for start in range(0, max(first.shape[0], second.shape[0]), step)
        )

    def _rows(self, stored: StoredTensor, start: int, stop: int) -> Tensor:
        if self._touched >= _SLICE_ELEMENTS:
            self._files, self._touched = {}, 0
        rows = self._whole(stored)[start:stop]
        self._touched += rows.numel()
        return rows

    def _whole(self, stored: StoredTensor) -> Tensor:
        """A view of the file, of which nothing has been read yet."""
        if stored.path not in self._files:
            self._files[stored.path] = safe_open(stored.path, framework="pt")
        tensor: Tensor = self._files[stored.path].get_tensor(stored.name)
        return stored.part(tensor) if stored.part else tensor


def some_names(names: list[str]) -> str:
    more = f" and {len(names) - 3} more tensors" if len(names) > 3 else ""
    return ", ".join(repr(name[:200]) for name in names[:3]) + more
