"""Pinned host memory, and copies to and from the device that do not wait for the steps queued before them."""

import mmap
import weakref
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.ops.cpu.memory import anonymous
from plait.protocol.errors import ConfigError


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> Tensor:
    """A host copy that may be read once the device has passed this point."""
    return tensor.to("cpu", non_blocking=True)


def pinned(size: int) -> Tensor:
    """Bytes that kernels can read in place. Torch's own allocator would round their number up to a power of two."""
    try:
        memory = anonymous(size, huge=True)
    except OSError:
        raise _refusal(size) from None
    return _pinned(memory)


def shared(file: IO[bytes], size: int, pin: bool) -> Tensor:
    """Bytes that other processes can map too."""
    file.truncate(size)
    memory = mmap.mmap(file.fileno(), size)
    return _pinned(memory) if pin else torch.from_numpy(np.frombuffer(memory, np.uint8))


def _pinned(memory: mmap.mmap) -> Tensor:
    owner = np.frombuffer(memory, np.uint8)
    block, runtime = torch.from_numpy(owner), torch.cuda.cudart()
    block[:: mmap.PAGESIZE] = 0  # on all cores, where the driver would fault the pages in one by one
    if runtime.cudaHostRegister(block.data_ptr(), len(block), 0) != runtime.cudaError.success:
        raise _refusal(len(block))
    weakref.finalize(owner, _unpin, block.data_ptr(), memory).atexit = False
    return block


def _refusal(size: int) -> ConfigError:
    return ConfigError(f"{size / 2**30:.1f} GiB more of host memory could not be pinned; free some.")


def _unpin(address: int, memory: mmap.mmap) -> None:
    """It is given the mapping only to keep that alive until now."""
    torch.cuda.cudart().cudaHostUnregister(address)
