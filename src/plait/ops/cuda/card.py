"""What the GPU offers, and the overlap of one kernel's start with the end of the one before.

With programmatic dependent launch (PDL), a kernel calls `let_next_start` first, may then read whatever no kernel
of this step's layers writes (weights, the batch, page tables), and calls `wait_for_previous` before anything else.
Every program must wait, or the kernel after it could overtake the one before.
"""

from dataclasses import dataclass
from functools import cache
from threading import get_ident
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# For kernels' signatures. Triton takes no notice of them. An optional argument is None when compiling.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

FUSE = {"enable_fp_fusion": True}  # for every launch: Triton 3.9 warns unless it is told, and 3.10 stops fusing


@dataclass(frozen=True)
class Card:
    processors: int
    shared_bytes: int
    generation: int  # the major number of its compute capability
    fp8: bool  # whether its tensor cores multiply FP8

    @property
    def launch(self) -> dict[str, bool]:
        """Launch arguments for a kernel that has a `PDL` parameter."""
        return FUSE | ({"PDL": True, "launch_pdl": True} if self.generation >= 9 else {"PDL": False})


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(processors=4, shared_bytes=227 << 10, generation=0, fp8=True)
    properties: Any = torch.cuda.get_device_properties(device)
    fp8 = (properties.major, properties.minor) >= (8, 9)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major, fp8)


def arrivals(device: torch.device) -> torch.Tensor:
    """For each tile of a split product, how many of its programs have finished. Zero between launches."""
    return _arrivals(device, get_ident())


@cache
def _arrivals(device: torch.device, thread: int) -> torch.Tensor:
    """Each engine's thread has its own, since one may warm up on a second stream while another serves."""
    return torch.zeros(4096, dtype=torch.int32, device=device)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def let_next_start(PDL: constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(PDL: constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(pointers: Block, PDL: constexpr) -> None:
    """Asks for these cache lines, so that they arrive while the kernel waits."""
    if PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
        )
