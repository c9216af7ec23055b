"""Finds the part of a config that describes the language model, with its family's defaults and the user's overrides."""

import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

from plait.config.families import find_kin, strangers
from plait.config.fields import Fields
from plait.config.rope import ROPE_KEYS, rope_settings, unscaled, with_one_rope, without_theta

_OVERRIDES = "json_model_override_args"
_NESTINGS = (
    ("thinker_config", "text_config"),
    ("thinker_config",),
    ("llm_config",),
    ("language_config",),
    ("text_config",),
)
_OUTER_KEYS = (  # the top level's value wins
    *("quantization_config", "compression_config", "tie_word_embeddings", "backbone_hidden_size"),
    *("id2label", "num_labels", "is_matryoshka", "matryoshka_dimensions"),
)
_NULL_IS_A_VALUE = re.compile(  # elsewhere a null takes the family's default
    r"sliding_window|num_key_value_heads|q_lora_rank|n_shared_experts|n_group|zero_expert_num|.*_softcapping"
)


def architecture_of(top: Fields) -> str:
    return str(top.read(list[str], "architectures", least=1)[0])


def model_type_of(text: Fields, top: Fields) -> str:
    return str(text.read(str, "model_type", default=top.read(str, "model_type", default="")))


def text_config(published: Fields, architecture: str, overrides: Mapping[str, Any]) -> Fields:
    """Shapes come from a nested text config alone, since other parts of the model reuse the same keys."""
    path = _nesting(published, architecture)
    own = reduce(Fields.section, path, published)
    model_type = model_type_of(own, published)
    kin, values = find_kin(architecture, model_type), dict(own.values)
    defaults = {**kin.defaults, **strangers.unstated(model_type, own)}
    if path:
        defaults = {**kin.nested_defaults, **defaults}
        values |= {key: published.values[key] for key in _OUTER_KEYS + kin.outer_keys if published.has(key)}
    given = {key: value for key, value in values.items() if value is not None or _NULL_IS_A_VALUE.fullmatch(key)}
    return _text_overridden(Fields({**defaults, **given}, published.origin), path, overrides)


def resolved_config(published: Fields, architecture: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The whole config for other code to read: each override is where it belongs, and there is one set of ropes."""
    path = _nesting(published, architecture)
    values = with_one_rope(_text_overridden(reduce(Fields.section, path, published), path, overrides))
    values.pop(path[0] if path else "text_config", None)
    top = overridden(published, {key: value for key, value in overrides.items() if key in published.values})
    for depth in reversed(range(len(path))):
        values = {**reduce(Fields.section, path[:depth], top).values, path[depth]: values}
    return values


def _text_overridden(text: Fields, path: tuple[str, ...], overrides: Mapping[str, Any]) -> Fields:
    addressed = reduce(Fields.section, path or ("text_config",), Fields(overrides, _OVERRIDES))
    return overridden(overridden(text, overrides), addressed.values)


def _nesting(top: Fields, architecture: str) -> tuple[str, ...]:
    if strangers.is_flat(architecture):
        return ()
    for path in _NESTINGS:
        nested = reduce(Fields.section, path, top)
        # Beside a whole model's shape, a fragment is left over from some conversion.
        fragment = top.has("num_hidden_layers") and not (nested.has("num_hidden_layers") or nested.has("model_type"))
        if nested.values and not fragment:
            return path
    return ()


def overridden(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    """An object merges into one that is there, and any other value replaces."""
    values = dict(fields.values)
    for key, value in overrides.items():
        if key in ROPE_KEYS:
            merged = rope_settings(Fields(values, fields.origin), Fields({key: value}, _OVERRIDES))
            values |= dict.fromkeys(ROPE_KEYS, unscaled(merged) if value is None else merged)
        elif isinstance(values.get(key), dict) and isinstance(value, dict):
            values[key] = overridden(Fields(values[key], fields.origin), value).values
        else:
            values[key] = value
    if "rope_theta" in overrides:  # which would lose to the one among the settings
        values |= dict.fromkeys(ROPE_KEYS, without_theta(rope_settings(Fields(values, fields.origin))))
    return Fields(values, fields.origin)
