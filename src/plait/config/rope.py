"""Positions: how many a model has, and how its heads turn with them."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plait.config.fields import Fields, Positive
from plait.config.kinds import FULL, SLIDING, Kind
from plait.protocol.errors import ConfigError, Unsupported, shown

_LENGTH_KEYS = (
    "max_sequence_length",
    "seq_length",
    "max_seq_len",
    "model_max_length",
    "max_position_embeddings",
    "n_positions",
)
_ORIGINAL = "original_max_position_embeddings"
_METHODS = ("default", "linear", "llama3", "longrope", "proportional", "yarn")
_KINDS = (FULL, SLIDING)
_PART = "partial_rotary_factor"
_LOCAL = "rope_local_base_freq"  # of the sliding layers
_LONGEST = 1 << 30  # positions are 32-bit
_OPT_INS = ("PLAIT_ALLOW_LONGER_CONTEXT", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # one thing with two names


@dataclass(frozen=True)
class Rope:
    """The pair (j, j + reach) of a head turns by position * frequencies[j], and its cos and sin take `scale`.

    What belongs to no such pair is left as it is.
    """

    frequencies: tuple[float, ...]
    reach: int
    scale: float = 1.0


def derived_length(text: Fields) -> int:
    return max(_stretched(text, _trained_length(text)) - reserved_positions(text), 1)


def reserved_positions(text: Fields) -> int:
    """RoBERTa and its kin number their tokens on from the padding's id."""
    return text.size("pad_token_id", default=1, least=0) + 1 if text.flag("positions_follow_padding") else 0


def embedded_positions(text: Fields) -> int:
    """Those that an encoder's table has a row for, whatever other keys say of its length."""
    return text.size("max_position_embeddings") - reserved_positions(text)


def longer_context_allowed() -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "true") for name in _OPT_INS)


def context_length(derived: int, wanted: int | None) -> int:
    if wanted is not None and wanted > derived:
        problem = f"context_length {wanted} is more than the {derived} tokens that this model was made for"
        if not longer_context_allowed():
            raise ConfigError(f"{problem}; lower it, or set {_OPT_INS[0]}=1 to accept worse output.")
        logging.getLogger(__name__).warning("%s, so output may be worse.", problem)
    return wanted or derived


def _trained_length(text: Fields) -> int:
    if length := text.limit(*_LENGTH_KEYS):
        return length
    for key in filter(text.has, _LENGTH_KEYS):
        if text.read(float, key) < 1:  # no limit is no fault, but a length of nothing is
            text.size(key)
    return 2048


def _stretched(text: Fields, base: int) -> int:
    """The context that the rope settings make of `base` tokens."""
    if _by_kind(text):
        return base
    settings, method = _settings(text, FULL)
    if not settings.has("factor") or method == "llama3" or settings.values.get("rope_type") == "default":
        return base
    factor = settings.positive("factor")
    if not settings.has(_ORIGINAL):
        return min(max(int(base * factor), 1), _LONGEST)
    return min(max(base, int(settings.size(_ORIGINAL) * factor)), _LONGEST) if method == "yarn" else base


def short_length(text: Fields) -> int | None:
    """Under LongRoPE, the longest context that takes the short factors."""
    for kind in _KINDS:
        settings, method = _settings(text, kind)
        if method == "longrope":
            return settings.size(_ORIGINAL, default=_trained_length(text))
    return None


def steady_length(text: Fields) -> int | None:
    """In transformers, a sequence that passes this length changes the angles of all its tokens."""
    return (
        _trained_length(text) if any(_settings(text, kind)[1] == "dynamic" for kind in _KINDS) else short_length(text)
    )


def read_rope(text: Fields, rotates_part: bool, context_length: int, kind: Kind, head_dim: int) -> Rope:
    if other := [key for key, value in rope_settings(text).items() if isinstance(value, dict) and key not in _KINDS]:
        raise Unsupported(
            f"{text.origin} has rope settings for {shown(other[0])}; the kinds of layer are {' and '.join(_KINDS)}."
        )
    settings, method = _settings(text, kind)
    if method not in _METHODS:
        raise Unsupported(f"Rope type {shown(method)} in {text.origin} is not supported; use {', '.join(_METHODS)}.")
    theta = settings.positive("rope_theta", default=text.positive("rope_theta", default=10000.0))
    if theta <= 1:
        raise ConfigError(f"'rope_theta' in {text.origin} cannot be {theta:g}; it must be above 1.")
    part = int(head_dim * settings.within(_PART, 0, 1, default=text.within(_PART, 0, 1, default=1)))
    span = head_dim if method == "proportional" else part  # the width that pairs and exponents are reckoned in
    if span < head_dim and not rotates_part:
        raise Unsupported(
            f"{text.origin} rotates only part of each head by rope type {method}, unlike its family; use another model."
        )
    if span % 2 or part < 2:
        raise ConfigError(f"{text.origin} rotates {part} of a head's {head_dim} numbers, which do not make pairs.")
    plain = [theta ** (-2 * pair / span) for pair in range(part // 2)]
    if method == "default":
        return Rope(tuple(plain), span // 2)
    original = settings.size(_ORIGINAL, default=_trained_length(text))
    if method == "longrope":
        return _long_rope(settings, plain, original, _trained_length(text), context_length)
    if method in ("linear", "proportional"):
        slowed = [1.0] * len(plain)
    elif method == "llama3":
        low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
        slowed = [1 - _ramp(original * frequency / math.tau, low, high) for frequency in plain]
    else:
        slowed = _yarn_shares(settings, theta, span, original)
    factor = settings.positive("factor", default=1) if method == "proportional" else settings.positive("factor")
    frequencies = tuple(value * (1 - share + share / factor) for value, share in zip(plain, slowed, strict=True))
    return Rope(frequencies, span // 2, _yarn_scale(settings, factor) if method == "yarn" else 1.0)


def latent_sharpening(text: Fields) -> float:
    """What YaRN multiplies the scores of latent attention by."""
    settings, method = _settings(text, FULL)
    applies = all(settings.flag(key, default=True) for key in ("apply_yarn_scaling", "apply_scale"))
    if method == "default" or not (applies and settings.has("factor")):
        return 1.0
    return _magnitude(settings.within("mscale_all_dim", 0, 1000, default=0), settings.positive("factor")) ** 2


def rope_settings(*configs: Fields) -> Mapping[str, Any]:
    """Their settings as one, the later winning.

    A file may have both keys: model cards say to add `rope_scaling`, and transformers writes `rope_parameters`.
    """
    return _merged(*(config.section(key) for config in configs for key in ROPE_KEYS))


def with_one_rope(text: Fields) -> dict[str, Any]:
    """Its values. Of both keys, transformers would read only one."""
    if not all(map(text.has, ROPE_KEYS)):
        return dict(text.values)

    def own(kind: Kind) -> dict[str, Any]:
        values = {"rope_theta": text.values.get("rope_theta"), "rope_type": "default"}
        values |= {key: value for key, value in _settings(text, kind)[0].values.items() if value is not None}
        return {key: value for key, value in values.items() if not isinstance(value, dict | None)}

    others = {key: value for key, value in text.values.items() if key not in ROPE_KEYS}
    return {**others, ROPE_KEYS[0]: {kind: own(kind) for kind in _KINDS} if _by_kind(text) else own(FULL)}


def without_theta(settings: Mapping[str, Any]) -> dict[str, Any]:
    """So that the config's own `rope_theta` counts."""
    cleared = {**settings, "rope_theta": None}
    if isinstance(settings.get(FULL), dict):
        cleared[FULL] = without_theta(settings[FULL])
    return cleared


def unscaled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without what stretches the context."""
    kept = ("rope_theta", _PART, "rope_type") if settings.get("rope_type") == "proportional" else ("rope_theta", _PART)
    by_kind = {kind: unscaled(part) for kind in _KINDS if isinstance(part := settings.get(kind), dict)}
    return {key: settings[key] for key in kept if key in settings} | by_kind


def _merged(*parts: Fields) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in parts:
        earlier = Fields(merged, part.origin)
        if part.read(str, "rope_type", "type", default=None) == "yarn":  # with earlier factors it would mean LongRoPE
            merged = {key: value for key, value in merged.items() if key not in ("long_factor", "short_factor")}
        merged = {**merged, **part.values}
        if method := part.read(str, "rope_type", "type", default=earlier.values.get("rope_type")):
            merged["rope_type"] = method
        for kind in filter(part.has, _KINDS):
            merged[kind] = _merged(earlier.section(kind), part.section(kind))
    return merged


def _by_kind(text: Fields) -> bool:
    return text.has(_LOCAL) or any(isinstance(value, dict) for value in rope_settings(text).values())


def _settings(text: Fields, kind: Kind) -> tuple[Fields, str]:
    """Where each kind of layer has its own settings, those that name no kind are for the full layers."""
    settings = Fields(rope_settings(text), text.origin)
    if kind == SLIDING and _by_kind(text):
        parts = [Fields({"rope_theta": text.values.get(_LOCAL)}, text.origin), settings.section(SLIDING)]
    else:
        parts = [settings, settings.section(FULL)]
        if settings.read(str, "rope_type", default="default") != "default":  # as model cards say to add
            parts.append(Fields({k: v for k, v in settings.values.items() if k != "rope_theta"}, text.origin))
    values = _merged(*parts)
    method = values.get("rope_type") or "default"
    if method == "su" or (method == "yarn" and "long_factor" in values):  # its earlier names
        method = "longrope"
    if method in ("llama3", "longrope", "yarn") and text.has(_ORIGINAL):  # one outside the settings wins
        values[_ORIGINAL] = text.values[_ORIGINAL]
    return Fields(values, text.origin), method


def _long_rope(settings: Fields, plain: list[float], original: int, trained: int, context_length: int) -> Rope:
    """One set of factors serves all requests, since keys that are cached under one are wrong under the other."""
    key = "long_factor" if context_length > original else "short_factor"
    factors = settings.read(list[Positive], key, least=len(plain), most=len(plain))
    stretch = max(settings.positive("factor", default=trained / original), 1)
    scale = settings.positive("attention_factor", default=math.sqrt(1 + math.log(stretch, max(original, 2))))
    return Rope(tuple(value / factor for value, factor in zip(plain, factors, strict=True)), len(plain), scale)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / max(high - low, 1e-3), 0.0), 1.0)


def _yarn_shares(settings: Fields, theta: float, head_dim: int, original: int) -> list[float]:
    """How far each pair is slowed: not at all if it turns often within the original context, fully if seldom."""

    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(original / (math.tau * times)) / (2 * math.log(theta))

    low = pair_that_turns(settings.positive("beta_fast", default=32))
    high = pair_that_turns(settings.positive("beta_slow", default=1))
    if settings.flag("truncate", default=True):
        low, high = math.floor(low), math.ceil(high)
    return [_ramp(pair, max(low, 0), min(high, head_dim - 1)) for pair in range(head_dim // 2)]


def _magnitude(weight: float, factor: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_scale(settings: Fields, factor: float) -> float:
    weight, all_dims = (settings.within(key, 0, 1000, default=0) for key in ("mscale", "mscale_all_dim"))
    derived = (
        _magnitude(weight, factor) / _magnitude(all_dims, factor) if weight and all_dims else _magnitude(1, factor)
    )
    return settings.positive("attention_factor", default=derived)
