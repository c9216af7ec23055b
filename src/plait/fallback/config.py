"""A config as plait reads it, in the form that transformers' stricter classes take."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

_NUMBER = re.compile(r"\s*-?\d{1,18}(?P<fraction>(\.\d*)?([eE][-+]?\d+)?)\s*", re.ASCII)
_TEXT_KEYS = re.compile(r"id2label|_name_or_path|.*version")
# How a model runs is plait's to say, and some of these would have transformers fetch code.
_DROPPED_KEYS = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|return_dict|torchscript|output_(attentions|hidden_states|router_logits)"
)


def cleaned_config(kind: Any, values: Mapping[str, Any]) -> Any:
    """A null stays only where the class allows one, since it may mean something else than its default."""
    fields = getattr(kind, "__dataclass_fields__", {})
    strict = {name for name, field in fields.items() if not re.search("None|Optional|Any", str(field.type))}
    return kind.from_dict(_typed({key: own for key, own in values.items() if own is not None or key not in strict}))


def _typed(value: Any) -> Any:
    """A copy in which numbers and truth values that were written as strings are not."""
    if isinstance(value, dict):
        kept = (key for key in value if not _DROPPED_KEYS.fullmatch(str(key)))
        return {key: (deepcopy if _TEXT_KEYS.fullmatch(str(key)) else _typed)(value[key]) for key in kept}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    if number := _NUMBER.fullmatch(value):
        return float(value) if number["fraction"] else int(value)
    return {"true": True, "false": False}.get(value.lower(), value)
