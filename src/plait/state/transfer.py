"""Copies between host and device that do not wait for the steps queued before them."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> Tensor:
    """A host copy that may be read once the device has passed this point."""
    return tensor.to("cpu", non_blocking=True)
