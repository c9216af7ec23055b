"""GPUs to plan for: the memory that the driver reports, and the bandwidth on the maker's data sheet."""

import re
from dataclasses import dataclass, replace

from plait.protocol.errors import ConfigError, unknown_name

_CARDS = {  # MiB and GB/s
    "B200": (183359, 8000),
    "H200": (143771, 4800),
    "H100": (81559, 3350),
    "H100-NVL": (95830, 3900),
    "H100-PCIe": (81559, 2000),
    "H20": (97871, 4000),
    "A100": (81920, 2039),
    "A100-40GB": (40960, 1555),
    "L40S": (46068, 864),
    "L4": (23034, 300),
    "A10": (23028, 600),
    "RTX-PRO-6000": (97887, 1792),
    "RTX-6000-Ada": (49140, 960),
    "RTX-A6000": (49140, 768),
    "RTX-5090": (32607, 1792),
    "RTX-4090": (24564, 1008),
    "RTX-4080": (16376, 717),
    "RTX-3090": (24576, 936),
}
GPU_NAMES = tuple(_CARDS)


@dataclass(frozen=True)
class Gpu:
    name: str
    bytes: int
    bytes_per_second: float | None = None


def find_gpu(name: str, gigabytes_per_second: float | None = None) -> Gpu:
    """By a card's name, or by a size. As on a card's box, a GB of memory is 2**30 bytes."""
    cards = {_plain(card): Gpu(card, size << 20, rate * 1e9) for card, (size, rate) in _CARDS.items()}
    size = re.fullmatch(r"\s*(\d{1,4}(?:\.\d{1,3})?)\s*(?:g|gb|gib)?\s*", name, re.IGNORECASE | re.ASCII)
    sized = Gpu(f"{size[1]} GB", int(float(size[1]) * 2**30)) if size and 0 < float(size[1]) < 1000 else None
    if (gpu := cards.get(_plain(name), sized)) is None:
        raise ConfigError(f"{unknown_name('GPU', name, _CARDS)} A size, such as 24GB, also serves.")
    if gigabytes_per_second is not None and not 0 < gigabytes_per_second < 1e9:
        raise ConfigError(f"A bandwidth cannot be {gigabytes_per_second:g}; give a positive number of GB/s.")
    return replace(gpu, bytes_per_second=gigabytes_per_second * 1e9) if gigabytes_per_second else gpu


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|sxm\d?|hbm3e?|(?<=[ _-])80 ?gb?|[ _-]", "", name.lower())
