"""A config as plait reads it, in the form that transformers' stricter classes take."""

import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

_NUMBER = re.compile(r"\s*-?\d{1,18}(?P<fraction>(\.\d*)?([eE][-+]?\d+)?)\s*", re.ASCII)
_TEXT_KEYS = re.compile(r"id2label|_name_or_path|.*version")
# How a model runs is plait's to say, and some of these would have transformers fetch code.
_DROPPED_KEYS = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|return_dict|torchscript|output_(attentions|hidden_states|router_logits)"
)


def cleaned(values: Mapping[str, Any], kind: Any = None) -> dict[str, Any]:
    """A copy with the types that the config class declares. A null stays only where that allows one."""
    fields, result = getattr(kind, "__dataclass_fields__", {}), {}
    for key, value in values.items():
        declared = str(fields[key].type) if key in fields else "Any"
        if _TEXT_KEYS.fullmatch(str(key)):
            result[key] = value
        elif isinstance(value, dict):
            result[key] = cleaned(value, _nested_kind(kind, key, value))
        elif (typed := _typed(value, declared)) is not None or re.search("None|Optional|Any", declared):
            result[key] = typed
    return {key: value for key, value in result.items() if not _DROPPED_KEYS.fullmatch(str(key))}


def _nested_kind(outer: Any, key: str, values: Mapping[str, Any]) -> Any:
    named = str(values.get("model_type"))
    return CONFIG_MAPPING[named] if named in CONFIG_MAPPING else getattr(outer, "sub_configs", {}).get(key)


def _typed(value: Any, declared: str) -> Any:
    if isinstance(value, list):
        return [_typed(item, declared) for item in value]
    if isinstance(value, str):
        if not (number := _NUMBER.fullmatch(value)):
            return {"true": True, "false": False}.get(value.lower(), value)
        value = float(value) if number["fraction"] else int(value)
    whole, fractional = "int" in declared, "float" in declared
    if type(value) is int and fractional and not whole:
        return float(value)
    if type(value) is float and whole and not fractional:
        return int(value) if value.is_integer() else None if value == math.inf else value
    return value
