"""Every piece of arithmetic, once as a PyTorch reference and again for each back end that tunes it."""

import torch

from plait.ops.interface import Ops
from plait.protocol.errors import ConfigError


def ops_for(device: torch.device) -> Ops:
    if device.type == "cpu":
        from plait.ops.cpu import build, cpu_ops

        return cpu_ops(*build.chosen_tiles())
    if device.type != "cuda":
        from plait.ops.reference import REFERENCE

        return REFERENCE
    try:
        from plait.ops.cuda import CUDA
    except ImportError as error:
        raise ConfigError(f"The GPU kernels need Triton ({error}); install it, or choose the device cpu.") from None
    return CUDA
