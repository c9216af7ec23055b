"""A `ModelSpec` as plain data."""

from dataclasses import asdict
from typing import Any

from plait.config.prediction import prediction_layers, prediction_spec
from plait.config.quantization import Quantization
from plait.config.rope import latent_sharpening
from plait.config.routing import expert_shape
from plait.config.spec import ModelSpec
from plait.config.support import other_attention
from plait.config.task import allowed_dimensions


def facts(spec: ModelSpec) -> dict[str, Any]:
    experts, quantization, dimensions = expert_shape(spec.fields), spec.quantization, allowed_dimensions(spec.fields)
    shapes = dict.fromkeys(zip(spec.effective_kinds, spec.layer_heads, strict=True))
    return {
        "architecture": spec.architecture,
        "task": spec.task,
        "dtype": spec.dtype,
        "context_length": spec.context_length,
        "attention": spec.attention,
        "layers": spec.layer_counts,
        "sliding_window": spec.sliding_window,
        "kv_bytes_per_token": spec.kv_bytes_per_token,
        "quantization": quantization.method if quantization else None,
        "eos_token_ids": list(spec.eos_token_ids),
        "multimodal": spec.multimodal,
        "hidden_size": spec.hidden_size,
        "vocab_size": spec.vocab_size or None,
        "causal": spec.causal,
        "layer_kinds": [short(kind) for kind in spec.effective_kinds],
        "borrowing_layers": [layer for layer, owner in enumerate(spec.owners) if owner != layer or spec.assists],
        "heads": [{"layers": short(kind), **asdict(heads)} for kind, heads in shapes if heads],
        "chunk_size": spec.chunk or None,
        "sinks": [short(kind) for kind in spec.sinks],
        "latent": _latent(spec),
        "unsupported_attention": sorted(set(other_attention(spec).values())),
        "experts": experts and {"count": experts.experts, "chosen": experts.chosen, "width": experts.width},
        "prediction": _prediction(spec),
        "drafter_width": spec.hidden_size * spec.fields.size("hc_mult", default=1),
        "media": asdict(spec.media),
        "dimensions": list(dimensions) if isinstance(dimensions, tuple) else dimensions,
        "sampling_defaults": dict(spec.sampling_defaults),
        "quantization_details": quantization and _quantization(quantization),
        "kv_cache_dtype": "fp8" if spec.fp8_cache else spec.dtype,
    }


def short(kind: str) -> str:
    return kind.removesuffix("_attention")


def _quantization(own: Quantization) -> dict[str, Any]:
    plain = {name: getattr(own, name) for name in ("method", "bits", "group_size", "cache", "experts", "at_load")}
    return plain | {"block": list(own.block or ()), "skipped": list(own.skipped)}


def _latent(spec: ModelSpec) -> dict[str, Any] | None:
    if (latent := spec.latent) is None:
        return None
    scale = latent_sharpening(spec.fields) * (latent.plain_dim + latent.rotary_dim) ** -0.5
    indexer = spec.indexer and asdict(spec.indexer) | {"present": list(spec.indexer.present)}
    return {**asdict(latent), "softmax_scale": scale, "indexer": indexer}


def _prediction(spec: ModelSpec) -> dict[str, Any] | None:
    if not (layers := prediction_layers(spec)) or not (first := prediction_spec(spec)):
        return None
    return {"layers": layers, "kind": short(first.kinds[0]), "kv_bytes_per_token": first.kv_bytes_per_token}
