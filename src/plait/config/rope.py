"""Rotary settings, and the context length that follows from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plait.config.fields import Fields
from plait.protocol.errors import ConfigError, shown

_LENGTH_KEYS = (
    "max_sequence_length",
    "seq_length",
    "max_seq_len",
    "model_max_length",
    "max_position_embeddings",
    "n_positions",
)
_ORIGINAL = "original_max_position_embeddings"
_LONGEST = 1 << 30  # positions are 32-bit
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # one thing with two names


@dataclass(frozen=True)
class Rope:
    """Pair j of a head turns by position * frequencies[j]; cos and sin are multiplied by `scale`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


def derived_length(text: Fields) -> int:
    base = text.size(*_LENGTH_KEYS, default=2048)
    settings, kind = _settings(text)
    if not settings.has("factor") or kind in ("default", "llama3"):
        return base
    factor = settings.positive("factor")
    if not settings.has(_ORIGINAL):
        return min(max(int(base * factor), 1), _LONGEST)
    return min(max(base, int(settings.size(_ORIGINAL) * factor)), _LONGEST) if kind == "yarn" else base


def read_rope(text: Fields, head_dim: int) -> Rope:
    settings, kind = _settings(text)
    if head_dim % 2 or any(part.positive("partial_rotary_factor", default=1) != 1 for part in (settings, text)):
        raise ConfigError(f"{text.origin} rotates only part of each head, which is not supported; use another model.")
    theta = settings.positive("rope_theta", default=text.positive("rope_theta", default=10000.0))
    if theta <= 1:
        raise ConfigError(f"'rope_theta' in {text.origin} cannot be {theta:g}; it must be above 1.")
    plain = [theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)]
    if kind == "default":
        return Rope(tuple(plain))
    original = settings.size(_ORIGINAL, default=text.size(*_LENGTH_KEYS, default=2048))
    if kind == "linear":
        slowed = [1.0] * len(plain)
    elif kind == "llama3":
        low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
        slowed = [1 - _ramp(original * frequency / math.tau, low, high) for frequency in plain]
    elif kind == "yarn":
        slowed = _yarn_shares(settings, theta, head_dim, original)
    else:
        raise ConfigError(
            f"Rope type {shown(kind)} in {text.origin} is not supported; use default, linear, llama3 or yarn."
        )
    factor = settings.positive("factor")
    frequencies = tuple(value * (1 - share + share / factor) for value, share in zip(plain, slowed, strict=True))
    return Rope(frequencies, _yarn_scale(settings, factor) if kind == "yarn" else 1.0)


def rope_settings(*configs: Fields) -> Mapping[str, Any]:
    """Their settings as one, the later winning.

    A file may have both keys: model cards say to add `rope_scaling`, and transformers writes `rope_parameters`.
    """
    merged: dict[str, Any] = {}
    for part in (config.section(key) for config in configs for key in ROPE_KEYS):
        merged |= part.values
        merged["rope_type"] = part.read(str, "rope_type", "type", default=merged.get("rope_type", "default"))
    return merged


def _settings(text: Fields) -> tuple[Fields, str]:
    settings = Fields(rope_settings(text), text.origin)
    if any(isinstance(value, dict) for value in settings.values.values()):
        raise ConfigError(f"{text.origin} has rope settings for each kind of layer; only one set is supported.")
    kind = settings.values["rope_type"]
    if kind in ("llama3", "yarn") and text.has(_ORIGINAL):  # some configs keep it outside, and there it wins
        settings = Fields({**settings.values, _ORIGINAL: text.values[_ORIGINAL]}, text.origin)
    return settings, kind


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


def _yarn_scale(settings: Fields, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weight, all_dims = (settings.read(float, key, default=0) for key in ("mscale", "mscale_all_dim"))
    derived = magnitude(weight) / magnitude(all_dims) if weight and all_dims else magnitude(1)
    return settings.positive("attention_factor", default=derived)
