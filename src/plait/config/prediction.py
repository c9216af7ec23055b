"""A checkpoint's multi-token prediction layers, which are a model of their own."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec

from plait.config.fields import read_fields
from plait.config.kinds import FULL, SLIDING
from plait.config.routing import COUNT_KEYS
from plait.config.spec import ModelSpec

_LAYER = re.compile(r"(?:^|\.)(?P<own>mtp[._])?layers\.(?P<index>\d{1,4})\.")
_LONGEST_HEADER = 100 << 20  # as safetensors allows


def declared_layers(spec: ModelSpec) -> int | None:
    keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
    return spec.fields.size(*keys, least=0, most=64) if spec.fields.key(*keys) else None


def prediction_layers(spec: ModelSpec) -> int | None:
    """Unless the config denies them, the tensors' names decide, where the folder has those. None if nothing says."""
    if (declared := declared_layers(spec)) == 0 or not (names := _tensor_names(spec.folder)):
        return declared
    found = (match for name in names if "vis" not in name and "audio" not in name and (match := _LAYER.search(name)))
    return len({match[0] for match in found if match["own"] or int(match["index"]) >= len(spec.kinds)})


def prediction_spec(spec: ModelSpec) -> ModelSpec | None:
    """The first such layer. It attends as one of the model's own does; None if no layer is of that kind."""
    text = spec.fields
    slides = text.flag("mtp_slides") or 0 in text.read(list[int], "mtp_local_layer_ids", default=[])
    if (kind := SLIDING if slides else FULL) not in spec.kinds:
        return None
    if text.has("mtp_num_experts"):
        text = replace(text, values={**text.values, **dict.fromkeys(COUNT_KEYS, text.size("mtp_num_experts"))})
    heads = (spec.layer_heads[spec.kinds.index(kind)],)
    return replace(spec, kinds=(kind,), layer_heads=heads, owners=(0,), fields=text, follows=len(spec.kinds))


def _tensor_names(folder: Path) -> list[str]:
    if index := read_fields(folder / "model.safetensors.index.json").section("weight_map").values:
        return list(index)
    try:
        with (folder / "model.safetensors").open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
        return list(msgspec.json.decode(header, type=dict[str, msgspec.Raw]))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):  # it is missing, or is still being downloaded
        return []
