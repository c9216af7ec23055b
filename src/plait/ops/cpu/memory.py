"""Host memory for weights, and for what the ops of a tape give."""

import ctypes
import math
import mmap
import threading
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from plait.config.memory import round_up

_HUGE_PAGE, _REGION_BYTES = 2 << 20, 64 << 20


def anonymous(size: int, huge: bool = False) -> mmap.mmap:
    """Zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if huge:
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def release_freed() -> None:
    """glibc keeps the pages of freed tensors, and seldom fits another one into them."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Regions(threading.local):
    """Zeros in huge pages, which small matrices can only have by sharing them."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._left):
            region = torch.frombuffer(anonymous(max(size, _REGION_BYTES) + _HUGE_PAGE, huge=True), dtype=torch.uint8)
            self._left = region[-region.data_ptr() % _HUGE_PAGE :]
        taken, self._left = self._left[:size], self._left[round_up(size, 64) :]
        return taken


class Pool:
    """A block serves again once its tensor is gone, and stays mapped for the jobs that still name it."""

    def __init__(self) -> None:
        self._free: dict[int, list[mmap.mmap]] = defaultdict(list)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        bits = max(size - 1, mmap.PAGESIZE - 1).bit_length()
        # Only written pages count, so few sizes waste the least, up to where the addresses might be refused.
        free = self._free[room := 1 << (round_up(bits, 4) if bits <= 28 else bits)]
        block = free.pop() if free else anonymous(room)
        owner = np.frombuffer(block, np.uint8, size)
        weakref.finalize(owner, free.append, block).atexit = False
        return torch.from_numpy(owner).view(dtype).view(shape)
