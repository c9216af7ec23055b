"""A model, described from its config files before anything is built."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from plait.config.engine import DTYPES, EngineConfig
from plait.config.families import Family, find_family
from plait.config.fields import Fields, read_fields
from plait.config.kinds import Kind, layer_kinds, layer_states
from plait.config.latent import LatentShape, latent_shape
from plait.config.rope import ROPE_KEYS, Rope, derived_length, read_rope, rope_settings, unscaled, without_theta
from plait.config.routing import Routing
from plait.config.states import Recurrent, State, stored_state
from plait.protocol.errors import ConfigError, RequestError, shown
from plait.protocol.params import SamplingParams

_LONGER_CONTEXT = ("PLAIT_ALLOW_LONGER_CONTEXT", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
_OTHER_ATTENTION = {"alibi": "ALiBi", "dual_chunk_attention_config": "dual-chunk attention"}
_OTHER_ATTENTION |= dict.fromkeys(("compress_ratios", "sparse_attention_config"), "sparse attention")
_OTHER_ATTENTION |= dict.fromkeys(("index_topk", "index_n_heads", "index_head_dim"), "sparse attention")
_OUTER_KEYS = ("dtype", "torch_dtype", "quantization_config", "compression_config", "tie_word_embeddings")
_NULL_IS_MISSING = ("rope_parameters", "hidden_activation")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    family: str
    dtype: str
    context_length: int
    vocab_size: int
    hidden_size: int
    heads: int
    kinds: tuple[Kind, ...]  # of each layer, as are the two below
    layers: tuple[tuple[State, ...], ...]
    ropes: tuple[Rope | None, ...]
    latent: LatentShape | None
    routing: Routing | None
    needs_bos: bool
    assists: tuple[str, ...]
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    fields: Fields  # the text config itself, for the keys that only this family reads
    follows: int = 0  # if this is a checkpoint's prediction layer: the number of layers of the model itself


def describe(folder: Path, config: EngineConfig) -> ModelSpec:
    published, generation = read_fields(folder / "config.json"), read_fields(folder / "generation_config.json")
    top = _overridden(published, config.overrides)
    architecture = next(iter(top.read(list[str], "architectures")), "")
    try:
        name, family = find_family(architecture)
    except ConfigError:  # the sparse relatives of a family have names of their own
        _refuse_other_attention(top, top.section("text_config"))
        raise
    text = _overridden(_text_config(published, architecture, family), config.overrides)
    text = _overridden(text, Fields(config.overrides, "json_model_override_args").section("text_config").values)
    _refuse_quantized(text, read_fields(folder / "hf_quant_config.json"))
    _refuse_other_attention(text)
    if text.read(bool | str, "use_bidirectional_attention", default=False) not in (False, "vision"):
        raise ConfigError(
            f"'use_bidirectional_attention' in {text.origin} makes this an encoder; use a model that generates text."
        )

    heads = text.size("num_attention_heads", "n_head", "n_heads")
    derived = derived_length(text)
    length = _context_length(derived, config.context_length)
    vocab_size = text.size("vocab_size", "padded_vocab_size")
    kinds = layer_kinds(text, family)
    layers = layer_states(text, family, kinds, heads, max(derived, length))
    rope_of = cache(partial(read_rope, text, rotates_part=family.rotates_part))
    states = (stored_state(layers, layer) for layer in range(len(layers)))
    latent = latent_shape(text) if family.latent else None
    if routing := family.routing(text) if family.routing else None:
        routing.check(text)
    eos_ids = [token for fields in (top, text, generation) for token in fields.ids("eos_token_id")]
    if (dtype := _dtype(text, config.dtype)) == "float16" and family.large_activations:
        logging.getLogger(__name__).warning(
            "%s can overflow float16 and then writes nonsense; use bfloat16.", architecture
        )
    return ModelSpec(
        architecture=architecture,
        family=name,
        dtype=dtype,
        context_length=length,
        vocab_size=vocab_size,
        hidden_size=text.size("hidden_size", "n_embd", "d_model"),
        heads=heads,
        kinds=kinds,
        layers=layers,
        ropes=tuple(
            None if isinstance(state, Recurrent) else rope_of(kind, latent.rotary_dim if latent else state.head_dim)
            for kind, state in zip(kinds, states, strict=True)
        ),
        latent=latent,
        routing=routing,
        needs_bos=family.needs_bos,
        assists=family.assists,
        eos_ids=frozenset(token for token in eos_ids if 0 <= token < vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        fields=text,
    )


def _text_config(top: Fields, architecture: str, family: Family) -> Fields:
    """Shapes come from a nested text config alone, since other parts of the model reuse the same keys."""
    values = dict(top.values)
    if top.has("text_config") and not (architecture.endswith("ForCausalLM") and top.has("hidden_size")):
        nested = top.section("text_config")
        typed = nested.has("dtype") or nested.has("torch_dtype")
        outer = (key for key in _OUTER_KEYS + family.outer_keys if top.has(key) and not (typed and "dtype" in key))
        values = {**nested.values, **{key: top.values[key] for key in outer}}
    given = {key: value for key, value in values.items() if value is not None or key not in _NULL_IS_MISSING}
    return Fields({**family.defaults, **given}, top.origin)


def _overridden(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    values = dict(fields.values)
    for key, value in overrides.items():
        if key in ROPE_KEYS:
            merged = rope_settings(Fields(values, fields.origin), Fields({key: value}, "json_model_override_args"))
            values |= dict.fromkeys(ROPE_KEYS, unscaled(merged) if value is None else merged)
        elif isinstance(values.get(key), dict) and isinstance(value, dict):
            values[key] = _overridden(Fields(values[key], fields.origin), value).values
        else:
            values[key] = value
    if "rope_theta" in overrides:  # which would lose to the one among the settings
        values |= dict.fromkeys(ROPE_KEYS, without_theta(rope_settings(Fields(values, fields.origin))))
    return Fields(values, fields.origin)


def _refuse_other_attention(*configs: Fields) -> None:
    for config, key in product(configs, _OTHER_ATTENTION):
        if config.values.get(key):
            raise ConfigError(
                f"{key!r} in {config.origin} asks for {_OTHER_ATTENTION[key]}, a kind of attention that plait lacks; "
                "use another model."
            ) from None


def _refuse_quantized(text: Fields, side_file: Fields) -> None:
    sections = (text.section("quantization_config", "compression_config"), side_file.section("quantization"))
    for quantization in (section for section in sections if section.values):
        method = quantization.read(str, "quant_method", "quant_algo", default="an unnamed method")
        raise ConfigError(
            f"This checkpoint is quantized with {shown(method)}, which is not supported; use its 16-bit release."
        )


def _dtype(text: Fields, wanted: str) -> str:
    if wanted.lower() != "auto":
        return DTYPES[wanted.lower()]
    return "float16" if text.read(str, "dtype", "torch_dtype", default="") == "float16" else "bfloat16"


def longer_context_allowed() -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "true") for name in _LONGER_CONTEXT)


def _context_length(derived: int, wanted: int | None) -> int:
    if wanted is not None and wanted > derived:
        problem = f"context_length {wanted} is more than the {derived} tokens that this model was made for"
        if not longer_context_allowed():
            raise ConfigError(f"{problem}; lower it, or set {_LONGER_CONTEXT[0]}=1 to accept worse output.")
        logging.getLogger(__name__).warning("%s, so output may be worse.", problem)
    return wanted or derived


def _sampling_defaults(generation: Fields) -> dict[str, Any]:
    given = {
        key: generation.read(int if key == "top_k" else float, key) for key in _SAMPLING_KEYS if generation.has(key)
    }
    try:
        SamplingParams.parse(given)
    except RequestError as error:
        raise ConfigError(f"In {generation.origin}, {error}") from None
    return given
