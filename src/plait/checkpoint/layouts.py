"""Gives a checkpoint's tensors the names and shapes that models ask for, however they were saved."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from plait.checkpoint.files import StoredTensor
from plait.config.routing import MOST_EXPERTS
from plait.protocol.errors import ConfigError, shown

_LANGUAGE_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?(?P<rest>(?P<outer>lm_head\.|mtp\.)?.*)")
_HEADS = re.compile(r"(lm_head|mtp|score|\d+_Dense)\.")
_FUSED = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<parts>gate_up|down)_proj(?P<kind>_bias|_blocks|_scales|_scale_inv)?"
)
_KINDS = {  # what each expert's part is called, and the stacked tensor's axes
    None: ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_packed", 4),
    "_scales": ("weight_scale", 3),
    "_scale_inv": ("weight_scale_inv", 3),
}


def usual_layout(tensors: Mapping[str, StoredTensor], renames: Mapping[str, str]) -> dict[str, StoredTensor]:
    usual: dict[str, StoredTensor] = {}
    for name, tensor in _one_by_one(_text_model(tensors)):
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if name in usual:
            raise ConfigError(
                f"{shown(usual[name].name)} and {shown(tensor.name)} are the same weight; "
                "remove the files that do not belong to this checkpoint."
            )
        usual[name] = tensor
    return usual


def _text_model(tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
    """Of a multimodal checkpoint, only the language model, under the names that a text-only export has."""
    inner = {name: match for name in tensors if (match := _LANGUAGE_MODEL.match(name))}
    if "embed_tokens.weight" in tensors:  # saved without a head, and so without the name that sets it apart
        return {name if _HEADS.match(name) else f"model.{name}": tensor for name, tensor in tensors.items()}
    if not inner:
        return tensors
    renamed = {("" if match["outer"] else "model.") + match["rest"]: tensors[name] for name, match in inner.items()}
    return {name: tensor for name, tensor in tensors.items() if _HEADS.match(name)} | renamed


def _one_by_one(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """A layer's experts may be stacked in two tensors. With biases, gate and up alternate and floats are transposed."""
    for name, tensor in tensors.items():
        match = _FUSED.fullmatch(name)
        if not match or len(tensor.shape) != _KINDS[match["kind"]][1] or tensor.shape[0] > 2 * MOST_EXPERTS:
            yield name, tensor
            continue
        biased, parts = f"{match['experts']}.gate_up_proj_bias" in tensors, match["parts"].split("_")
        outline, kind = torch.empty(tensor.shape, device="meta"), _KINDS[match["kind"]][0]
        shared = kind == "weight_scale_inv"  # a block may hold the last gates and the first of the others
        for index, part in enumerate(parts):
            cut, serves = ((0, 1), (index, len(parts))) if shared else ((index, len(parts)), (0, 1))
            view = partial(_expert, index=cut[0], parts=cut[1], biased=biased, turned=biased and kind == "weight")
            shape = tuple(view(outline, expert=0).shape) if len(outline) else ()
            for expert in range(len(outline)):
                own = replace(tensor, shape=shape, part=partial(view, expert=expert), serves=serves)
                yield f"{match['experts']}.{expert}.{part}_proj.{kind}", own


def _expert(stacked: Tensor, expert: int, index: int, parts: int, biased: bool, turned: bool) -> Tensor:
    own = stacked[expert].t() if turned else stacked[expert].flatten(1) if stacked.ndim == 4 else stacked[expert]
    return own[index::parts] if biased else own.tensor_split(parts)[index]
