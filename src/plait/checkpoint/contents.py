"""Sorts a checkpoint's tensors into plain weights, quantized ones and the scales of a cache."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from plait.checkpoint.files import FLOATS, StoredTensor
from plait.checkpoint.packed import PackedTensor
from plait.checkpoint.packings import take_packed
from plait.config.formats import Format
from plait.config.quantization import Quantization
from plait.layers.weights import Weight

# Those for queries and probabilities serve engines that multiply them in FP8.
_CACHE_SCALE = re.compile(
    r"(?P<block>.*?)\.(?:(?:attn\.|(?:[qkv]|qkv)_proj\.)?(?P<of>[qkv]|kv|prob)_(?P<kind>scale|zero_point)"
    r"|(?P<made>[qkv])_proj\.output_scale)"
)


@dataclass(frozen=True)
class Contents:
    plain: dict[str, StoredTensor]  # also whatever has no place
    packed: dict[str, PackedTensor] | None = None  # None unless the config says that it is quantized
    cache_scales: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by an attention's name, and "k" or "v"

    @cached_property
    def formats(self) -> dict[str, Format] | None:
        return None if self.packed is None else {name: own.format for name, own in self.packed.items()}


def sort_out(
    tensors: Mapping[str, StoredTensor], weights: Mapping[str, Weight], quantization: Quantization | None
) -> Contents:
    rest = dict(tensors)
    scales = _take_cache_scales(rest, weights)
    if quantization is None or quantization.at_load:
        return Contents(rest, None, scales)
    found = {name: take_packed(rest, name, weight.shape, quantization) for name, weight in weights.items()}
    packed = {name: own for name, own in found.items() if own}
    for name, part in product(packed, ("bias", "weight_zero_point")):  # AutoGPTQ gives every module a bias
        if (idle := name.removesuffix("weight") + part) in rest and idle not in weights and _is_zero(rest[idle]):
            del rest[idle]
    return Contents(rest, packed, scales)


def _take_cache_scales(
    tensors: dict[str, StoredTensor], weights: Mapping[str, Weight]
) -> dict[tuple[str, str], Tensor]:
    scales = {}
    for name in [name for name in tensors if name.endswith(("_scale", "_zero_point"))]:
        match = _CACHE_SCALE.fullmatch(name)
        if not match or f"{match['block']}.o_proj.weight" not in weights:
            continue
        if match["kind"] == "zero_point":
            if _is_zero(tensors[name]):
                del tensors[name]
        elif tensors[name].dtype in FLOATS and tensors[name].readable:
            numbers = tensors.pop(name).mapped().flatten().to(torch.float32, copy=True)
            for plane in set(match["of"] or match["made"]) & {"k", "v"}:
                scales[match["block"], plane] = numbers
    return scales


def _is_zero(tensor: StoredTensor) -> bool:
    return tensor.readable and not tensor.mapped().any()
