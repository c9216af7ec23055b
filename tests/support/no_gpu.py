"""Lets a process without Triton's interpreter take the GPU's path on CPU tensors, though no kernel ever runs."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from plait.ops.cuda import card


def pretend(capability=90, shared_bytes=227 << 10):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            set_current_device=lambda device: None,
            get_current_stream=lambda device: 0,
            launcher_cls=lambda source, metadata: None,
        )
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("plait.ops.cuda.") and module is not card and hasattr(module, "card"):
            module.card = lambda device: card.Card(132, shared_bytes, capability // 10, capability >= 89)

    def nothing(*args, **options):
        return None

    torch.cuda.graph_pool_handle = torch.cuda.Stream = torch.cuda.synchronize = nothing
    torch.cuda.stream = nullcontext
    torch.cuda.CUDAGraph = lambda: SimpleNamespace(capture_begin=nothing, capture_end=nothing, replay=nothing)
