"""Which safetensors files make up a checkpoint, and what they hold."""

import errno
import glob
import json
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plait.config.fields import inner_path, read_fields
from plait.config.source import ModelSource
from plait.protocol.errors import ConfigError, shown

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
INTEGERS = {"I64": torch.int64, "I32": torch.int32}
_TYPES = FLOATS | INTEGERS | {"I8": torch.int8} | dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), torch.uint8)
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLED = ("*.bin", "*.pt", "*.pth", "*.ckpt", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    offset: int  # in bytes, of the file's tensor of that name
    file_shape: tuple[int, ...]  # of the same
    part: Callable[[Tensor], Tensor] = lambda whole: whole  # it may be only a view of that
    serves: tuple[int, int] = (0, 1)  # a grid of scales may lie over several matrices: which this one is, of how many

    @property
    def readable(self) -> bool:
        return self.dtype in _TYPES and 0 not in self.file_shape

    def outline(self) -> Tensor:
        return self.part(torch.empty(self.file_shape, dtype=_TYPES.get(self.dtype), device="meta"))

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "StoredTensor":
        return replace(self, shape=tuple(view(self.outline()).shape), part=lambda whole: view(self.part(whole)))

    def mapped(self) -> Tensor:
        """A view of the file, of which nothing has been read yet. The whole file might be too large to map."""
        dtype, skipped = _TYPES[self.dtype], self.offset % mmap.ALLOCATIONGRANULARITY
        size = skipped + math.prod(self.file_shape) * dtype.itemsize
        try:
            with self.path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=self.offset - skipped)
        except (OSError, ValueError) as error:
            raise MemoryError() if getattr(error, "errno", 0) == errno.ENOMEM else damaged(self.path, error) from None
        return self.part(torch.frombuffer(memory, dtype=dtype, offset=skipped).view(self.file_shape))


Slice = tuple[StoredTensor, tuple[slice, ...]]


def list_tensors(source: ModelSource, modules: Sequence[str] = ()) -> dict[str, StoredTensor]:
    """`modules` are folders with weights of their own, whose names then begin with the folder's."""
    tensors = _in_files(_weight_files(source))
    for module in modules:
        source.fetch([f"{glob.escape(module)}/{_SINGLE}"])
        tensors |= {f"{module}.{name}": own for name, own in _in_files([source.folder / module / _SINGLE]).items()}
    return tensors


def _in_files(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        try:
            # safetensors checks the header, but does not tell where a tensor lies. For torch it would map the file as
            # writable, which fails if that is larger than the memory.
            with safe_open(path, framework="np") as checked, path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in checked.keys():  # noqa: SIM118 (not a dictionary)
                    if name in tensors:
                        raise ConfigError(
                            f"{shown(name)} is in both {tensors[name].path} and {path.name}; "
                            "remove the file that does not belong to this checkpoint."
                        )
                    shape, offset = tuple(header[name]["shape"]), file.tell() + header[name]["data_offsets"][0]
                    tensors[name] = StoredTensor(path, name, shape, header[name]["dtype"], offset, shape)
        except FileNotFoundError:
            raise ConfigError(f"{path} is missing from the checkpoint; download it again.") from None
        except (SafetensorError, OSError) as error:
            raise damaged(path, error) from None
    return tensors


def mismatched(problem: str) -> ConfigError:
    return ConfigError(f"{problem}; check that config.json and the weights belong together and are complete.")


def damaged(path: Path, cause: object) -> ConfigError:
    way_out = "download it again (in a git clone, with `git lfs pull`)"
    return ConfigError(f"{path} is truncated or damaged ({cause}); {way_out}.")


def _weight_files(source: ModelSource) -> list[Path]:
    folder = source.folder
    source.fetch([_INDEX, _SINGLE])
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        shards = set(read_fields(folder / _INDEX).read(dict[str, str], "weight_map").values())
        names = [inner_path(name, folder / _INDEX) for name in sorted(shards)]
        source.fetch([glob.escape(name) for name in names])
        return [folder / name for name in names]
    source.fetch(["*.safetensors"])
    if paths := sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith(".")):
        return paths
    if any(folder.glob("*.gguf")):
        raise ConfigError(f"{source.name} has only GGUF weights, which plait does not read; use a safetensors release.")
    if any(path for pattern in _PICKLED for path in folder.glob(pattern)):
        raise ConfigError(
            f"{source.name} has only pickled weights, which can run code when loaded; convert them to safetensors."
        )
    raise source.lacks(
        "safetensors weights (pickled and GGUF ones are not read)",
        'download or convert them, or use load_format="dummy" for random ones',
    )
