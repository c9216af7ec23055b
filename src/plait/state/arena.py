"""The one block of memory that holds all state, and each layer's view of it."""

import math

import torch
from torch import Tensor

from plait.config.memory import MemoryPlan, buffer_bytes, buffers_of
from plait.ops.cpu.memory import anonymous
from plait.protocol.step import PageCopy


def reserve(size: int, device: torch.device, dense: bool = False) -> Tensor:
    """Bytes of no particular value. On the CPU they cost nothing until they are written, in huge pages if `dense`."""
    if device.type == "cpu":
        return torch.frombuffer(anonymous(size, huge=dense), dtype=torch.uint8)
    return torch.empty(size, dtype=torch.uint8, device=device)


class Arena:
    def __init__(self, plan: MemoryPlan, slabs: int, device: torch.device) -> None:
        self.plan = plan
        self.bytes = reserve((slabs + 1) * plan.slab_bytes, device, dense=True)
        self.bytes[: plan.slab_bytes] = 0  # the null pages
        self._pages = [self.bytes.view(-1, group.page_bytes) for group in plan.groups]

    def stacks(self, index: int) -> list[Tensor]:
        """Each of a group's buffers, with axes for pages and layers before its own."""
        group, offset, stacks = self.plan.groups[index], 0, []
        layers = self._pages[index][:, : group.layers * group.layer_bytes].unflatten(1, (group.layers, -1))
        for buffer in buffers_of(group.state):
            dtype = getattr(torch, buffer.dtype or self.plan.dtype)
            flat = layers[:, :, offset : offset + math.prod(buffer.shape) * dtype.itemsize]
            stacks.append(flat.view(dtype).unflatten(2, buffer.shape))
            offset += buffer_bytes(buffer, self.plan.dtype)
        return stacks

    def copy(self, copies: list[PageCopy]) -> None:
        for copy in copies:
            pages = self._pages[copy.group]
            if copy.source is None:
                pages[copy.target].zero_()
            else:
                pages[copy.target].copy_(pages[copy.source])
