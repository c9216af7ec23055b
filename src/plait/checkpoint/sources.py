"""Where a model's weights come from: nowhere (to survey them), a random generator, or files."""

import math
import re
from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from plait.checkpoint.files import StoredTensor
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

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
        self.weights[weight.name] = weight
        self.bytes += target.nbytes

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
            raise ConfigError(f"The checkpoint lacks {_some(missing)}; {way_out}.")
        if spare := [name for name in stored if name not in self.weights and not re.fullmatch(unused, name)]:
            raise ConfigError(f"The model has no place for the checkpoint's {_some(spare)}; {way_out}.")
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
        else:
            target.normal_(0, 0.02, generator=self._generator)


class FileWeights:
    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored

    def fill(self, target: Tensor, weight: Weight, share: tuple[slice, ...]) -> None:
        rows, step = share[0], max(1, _SLICE_ELEMENTS // math.prod(weight.shape[1:]))
        for first, part in zip(range(rows.start, rows.stop, step), target.split(step), strict=True):
            part.copy_(_read(self._stored[weight.name], (slice(first, first + len(part)), *share[1:])))


def _read(stored: StoredTensor, index: tuple[slice, ...]) -> Tensor:
    """Opens the file for each slice, so that its pages are unmapped as soon as the slice is dropped."""
    with safe_open(stored.path, framework="pt") as file:
        part: Tensor = file.get_slice(stored.name)[index]
    return part


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if first is second:
        return True
    height, width = first.shape
    step = max(1, _SLICE_ELEMENTS // width)
    parts = ((slice(start, min(start + step, height)),) for start in range(0, height, step))
    return all(torch.equal(_read(first, part), _read(second, part)) for part in parts)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more tensors" if len(names) > 3 else ""
    return ", ".join(repr(name[:200]) for name in names[:3]) + more
