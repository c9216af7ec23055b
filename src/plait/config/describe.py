"""From a model's config files to its `ModelSpec`."""

import os
from pathlib import Path
from typing import Any

from plait.config.engine import DTYPES, FP8_NAMES, EngineConfig
from plait.config.families import find_family, find_kin, mistral
from plait.config.fields import Fields, read_fields
from plait.config.heads import hidden_size, layer_heads
from plait.config.kinds import CHUNKED, RECURRENT, Kind, layer_kinds, sliding_window
from plait.config.latent import latent_shape, read_indexer
from plait.config.pooling import pools, read_modules
from plait.config.quantization import read_quantization
from plait.config.recurrent import gated_delta, other_rule
from plait.config.rope import context_length, derived_length
from plait.config.source import PARAMS, find_config
from plait.config.spec import ModelSpec
from plait.config.task import is_causal, read_media, read_task
from plait.config.text import architecture_of, model_type_of, overridden, resolved_config, text_config
from plait.protocol.errors import ConfigError, RequestError, shown
from plait.protocol.params import SamplingParams

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def describe_named(config: EngineConfig) -> ModelSpec:
    path = find_config(config.model_path, config.revision, config.download_dir)
    return describe(path.parent, config, path.name)


def describe(folder: Path, config: EngineConfig, file: str = "config.json") -> ModelSpec:
    published, generation = read_fields(folder / file), _generation_fields(folder, config.generation_config)
    if file == PARAMS:
        published = mistral.from_params(published)
    overrides = config.overrides
    own_sampling = config.sampling_defaults == "model" and config.generation_config != "vllm"
    top = overridden(published, overrides)
    architecture = architecture_of(top)
    text = text_config(published, architecture, overrides)
    kin = find_kin(architecture, model_type_of(text, top))
    doubled = kin.blocks > 1 or text.has("expert_ffn_hidden_size")
    kinds, latent, derived = layer_kinds(text, doubled), latent_shape(text), derived_length(text)
    length, window = context_length(derived, config.context_length), sliding_window(text)
    rule = kin.recurrent or (gated_delta if text.has("linear_num_key_heads") else other_rule)
    assists = bool(kin.assists) or text.has("backbone_hidden_size")
    embeds = pools(read_modules(folder)) or config.is_embedding or bool(kin.embeds_by)
    eos_ids = {token for fields in (top, text, generation) for token in fields.ids("eos_token_id")}
    return ModelSpec(
        architecture=architecture,
        task=read_task(architecture, top, text, embeds),
        dtype=(dtype := _dtype(top, text, config.dtype)),
        fp8_cache=_fp8_cache(config.kv_cache_dtype, dtype),
        context_length=length,
        vocab_size=text.size("vision_vocab_size", "vocab_size", "padded_vocab_size", default=0),
        hidden_size=hidden_size(text),
        causal=is_causal(architecture, text),
        assists=assists,
        kinds=kinds,
        layer_heads=layer_heads(text, kinds, latent),
        owners=tuple(range(len(kinds))) if assists else _owners(text, kinds),
        blocks=(1 + doubled) * text.size("loop_num", default=1, most=64),
        window=window if window < max(derived, length) else 0,
        chunk=text.size("attention_chunk_size") if CHUNKED in kinds else 0,
        latent=latent,
        indexer=read_indexer(text, len(kinds)) if latent else None,
        recurrent=rule(text) if RECURRENT in kinds else None,
        media=read_media(top, text, config.language_model_only),
        quantization=read_quantization(text, read_fields(folder / "hf_quant_config.json"), config.quantization),
        eos_token_ids=tuple(sorted(eos_ids)),
        sampling_defaults=_sampling_defaults(generation) if own_sampling else {},
        family=find_family(architecture),
        kin=kin,
        folder=folder,
        top=top,
        fields=text,
        resolved=resolved_config(published, architecture, overrides),
    )


def _generation_fields(folder: Path, wanted: str) -> Fields:
    if wanted in ("auto", "vllm"):
        return read_fields(folder / "generation_config.json")
    if not os.path.isfile(path := os.path.join(os.path.expanduser(wanted), "generation_config.json")):
        raise ConfigError(f"There is no {shown(path)}; generation_config is auto, vllm or a folder with that file.")
    return read_fields(Path(path))


def _owners(text: Fields, kinds: tuple[Kind, ...]) -> tuple[int, ...]:
    """The last layers may store nothing. Each then reads the last storing layer of its own kind."""
    storing = max(len(kinds) - text.count("num_kv_shared_layers"), 0)
    last = {kind: layer for layer, kind in enumerate(kinds[:storing])}
    for layer, kind in enumerate(kinds):
        if kind not in last:
            raise ConfigError(
                f"'num_kv_shared_layers' in {text.origin} leaves no earlier {kind} layer for layer {layer} to share "
                "its cache with; restore the published file."
            )
    return (*range(storing), *(last[kind] for kind in kinds[storing:]))


def _dtype(top: Fields, text: Fields, wanted: str) -> str:
    if wanted.lower() != "auto":
        return DTYPES[wanted.lower()]
    declared = text.read(str, "dtype", "torch_dtype", default=top.read(str, "dtype", "torch_dtype", default=""))
    return "float16" if DTYPES.get(declared.lower().removeprefix("torch.")) == "float16" else "bfloat16"


def _fp8_cache(wanted: str, dtype: str) -> bool:
    if wanted.replace("bf16", "bfloat16") not in ("auto", *FP8_NAMES, dtype):
        raise ConfigError(f"kv_cache_dtype cannot be {wanted} where the model's dtype is {dtype}; use auto or fp8.")
    return wanted in FP8_NAMES


def _sampling_defaults(generation: Fields) -> dict[str, Any]:
    given = {
        key: generation.read(int if key == "top_k" else float, key) for key in _SAMPLING_KEYS if generation.has(key)
    }
    try:
        SamplingParams.parse(given)
    except RequestError as error:
        raise ConfigError(f"In {generation.origin}, {error}") from None
    return given
