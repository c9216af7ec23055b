"""Tells a device that has run out of memory from a fault in the code."""

import re

import torch

from plait.protocol.errors import cause_of
from plait.protocol.messages import Failed

# CUDA itself, Triton, cuBLAS and torch's allocator for the CPU raise plain RuntimeErrors.
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED|can't allocate memory")


def lack_of_memory(error: Exception, started: bool) -> Failed | None:
    if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
        return None
    return Failed(
        f"The engine ran out of memory {'in a step' if started else 'as it started'} ({cause_of(error)}); "
        "stop whatever else is using the device, or lower mem_fraction_static, and start it again.",
        refused=not started,
    )
