"""Whether plait serves a model with its own layers, with transformers' or not at all, and over how many ranks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from plait.config.activation import activation_of
from plait.config.engine import EngineConfig
from plait.config.heads import Heads, unread_layer_keys
from plait.config.installed import find_model_code
from plait.config.kinds import CHUNKED, FULL, RECURRENT, SLIDING, sparse_list
from plait.config.rope import derived_length, embedded_positions, short_length, steady_length
from plait.config.spec import ModelSpec
from plait.config.states import DeltaShape
from plait.protocol.errors import ConfigError, Unsupported, shown
from plait.protocol.limits import MOST_RANKS

_MOST_EXPERTS_IN_ALL = 1 << 16  # each is listed by name before a model is known to fit
_OTHER_ATTENTION = {
    **dict.fromkeys(("compress_ratios", "sparse_attention_config"), "sparse attention"),
    **dict.fromkeys(("index_topk", "index_n_heads", "index_head_dim"), "sparse attention"),
    "dual_chunk_attention_config": "dual-chunk attention",
    "alibi": "ALiBi",
    **dict.fromkeys(("is_encoder_decoder", "cross_attention_layers"), "an encoder-decoder's cross-attention"),
}


@dataclass(frozen=True)
class Support:
    spec: ModelSpec  # as it is served, perhaps with a shorter context
    fallback: str | None = None  # why transformers' layers serve it


def choose_implementation(spec: ModelSpec, config: EngineConfig) -> Support:
    """Raises ConfigError if neither can serve the model."""
    _check_either(spec)
    if config.model_impl == "transformers":
        reason = "model_impl asks for them"
    else:
        try:
            _check_native(spec)
            return Support(spec if config.context_length else _shortened(spec, short_length(spec.fields)))
        except Unsupported as error:
            if config.model_impl != "auto":
                raise
            reason = str(error).split("; ")[0]
    unsplit = "its layers cannot be split, so leave out tp_size" * (config.tp_size > 1)
    if obstacle := _fallback_obstacle(spec, config) or unsplit:
        opening = "The" if config.model_impl == "transformers" else f"{reason}, and the"
        raise ConfigError(f"{opening} transformers fallback cannot serve it: {obstacle}.")
    return Support(_shortened(spec, fallback_reach(spec)), reason)


def _shortened(spec: ModelSpec, length: int | None) -> ModelSpec:
    return replace(spec, context_length=length) if length and length < spec.context_length else spec


def other_attention(spec: ModelSpec) -> dict[str, str]:
    """By the key that asks for it, each kind of attention that plait lacks."""
    places = (spec.fields, spec.top, spec.fields.section("attn_config"))
    found = {key: name for key, name in _OTHER_ATTENTION.items() if any(fields.says(key) for fields in places)}
    return found | ({listed: "sparse attention"} if (listed := sparse_list(spec.fields)) else {})


def _check_either(spec: ModelSpec) -> None:
    if other := other_attention(spec):
        [(key, name), *_] = other.items()
        raise ConfigError(
            f"{key!r} in {spec.fields.origin} asks for {name}, a kind of attention that plait lacks; use another model."
        )
    if spec.quantization:
        spec.quantization.check()
    spec.fields.size("vocab_size", "padded_vocab_size")
    if spec.task == "classify" and not spec.architecture.endswith("ForSequenceClassification"):
        raise ConfigError(f"A {spec.architecture} has a head that plait lacks; use a ...ForSequenceClassification.")
    if spec.task != "generate":
        _ = spec.pooling


def _check_native(spec: ModelSpec) -> None:
    """Raises Unsupported where other layers might serve the config, and ConfigError where it is broken."""
    family, origin = spec.kin, spec.fields.origin
    if spec.family is None:
        raise Unsupported(f"plait has no layers of its own for {shown(spec.architecture)}; leave out model_impl.")
    for lacking, what in _differences(spec):
        if lacking:
            raise Unsupported(f"{origin} {what}, unlike its family; use another model.")
    if family.recurrent and "full_attention_interval" not in family.defaults:
        spec.fields.read(list[str], "layer_types")
    if not spec.causal and spec.task == "generate":
        raise ConfigError(f"A {spec.architecture} is an encoder, which cannot generate; give is_embedding.")
    _ = activation_of(spec.fields), spec.ropes
    if spec.routing and spec.routing.experts * len(spec.kinds) > _MOST_EXPERTS_IN_ALL:
        raise ConfigError(
            f"{origin} has {len(spec.kinds)} layers of {spec.routing.experts} experts; "
            f"use a model with {_MOST_EXPERTS_IN_ALL:,} in all at most."
        )


def _differences(spec: ModelSpec) -> list[tuple[object, str]]:
    """What the description may hold and a family's layers may lack."""
    family, text, latent, heads = spec.kin, spec.fields, spec.latent, set(filter(None, spec.layer_heads))
    kinds = set(spec.kinds) - {FULL, SLIDING, *([RECURRENT] if family.recurrent else [])}
    encoder, unread = "is_causal" in family.defaults, unread_layer_keys(text)
    dim = spec.hidden_size // max(spec.heads, 1)
    return [
        (spec.causal == encoder, f"makes this {'a decoder' if encoder else 'an encoder'}"),
        (kinds, f"has {' and '.join(sorted(kinds))} layers"),
        (bool(latent) != family.latent, f"has {'' if latent else 'no '}latent attention"),
        (latent and SLIDING in spec.kinds, "gives latent attention a sliding window"),
        (latent and (latent.rank > 512 or max(*astuple(latent)[1:]) > 256), "has very wide latents or heads"),
        (not latent and any(own.key_dim != own.value_dim for own in heads), "has keys and values of different sizes"),
        (len({own.query for own in heads}) > 1, "varies its number of query heads"),
        (unread, f"sets {shown(''.join(unread[:1]))} in 'per_layer_config'"),
        (spec.blocks != family.blocks, "repeats its layers"),
        (spec.sinks and "add_swa_attention_sink_bias" not in family.defaults, "has attention sinks"),
        (spec.assists and not family.assists, "is an assistant's"),
        (encoder and spec.sliding_window, "has a sliding window"),
        (encoder and spec.context_length > embedded_positions(text), "has no embeddings for so many positions"),
        (encoder and heads != {Heads(spec.heads, spec.heads, dim, dim)}, "has heads that do not fill its width"),
        (
            encoder and text.read(str, "position_embedding_type", default="absolute") != "absolute",
            "has relative positions",
        ),
    ]


def _fallback_obstacle(spec: ModelSpec, config: EngineConfig) -> str | None:
    """Of those that show without running transformers. The engine then probes the model itself."""
    heads, reach = filter(None, spec.layer_heads), fallback_reach(spec)
    for lacking, what in (
        (not spec.causal, "it looks ahead, and only decoders are served"),
        (spec.assists, "it is an assistant"),
        (spec.quantization, "it reads no quantized weights, so use the 16-bit release and leave quantization out"),
        (spec.recurrent or spec.fields.key("mamba_d_state", "lru_width"), "it has recurrent layers"),
        (CHUNKED in spec.kinds, "it has chunked attention"),
        (spec.latent, "it has latent attention"),
        (len(set(spec.owners)) < len(spec.kinds), "its layers share caches"),
        (any(own.key_dim != own.value_dim for own in heads), "its keys and values differ in size"),
        ((config.context_length or 0) > reach, f"its positions hold for {reach} tokens, so lower context_length"),
    ):
        if lacking:
            return what
    code = find_model_code(spec)
    if code is None:
        return "transformers has no such class, and the checkpoint brings no code of its own ('auto_map')"
    if code.remote and not config.trust_remote_code:
        return "transformers has no such class, and the checkpoint's own code runs only with trust_remote_code"
    if not code.takes_attention:
        problem = f"the code of {spec.architecture} does not accept an outside attention function"
        if config.model_impl != "transformers":
            return problem
        logging.getLogger(__name__).warning("It seems that %s.", problem)
    return None


def fallback_reach(spec: ModelSpec) -> int:
    """transformers' layers see a batch as one sequence, whose length must not change how they rotate."""
    return min(derived := derived_length(spec.fields), steady_length(spec.fields) or derived)


def divides(spec: ModelSpec, ranks: int) -> bool:
    return all(holds(ranks) for holds, _ in _rules(spec, "the"))


def check_split(ranks: int, model: ModelSpec, drafters: Sequence[ModelSpec] = ()) -> None:
    """`drafters` must be split as the model is."""
    rules = [*_rules(model, "the model's"), *(rule for spec in drafters for rule in _rules(spec, "the drafter's"))]
    for holds, what in rules:
        if not holds(ranks):
            sizes = [str(size) for size in range(1, MOST_RANKS + 1) if all(rule(size) for rule, _ in rules)]
            raise ConfigError(f"tp_size {ranks} cannot split {what}; use {', '.join(sizes)}.")


def _rules(spec: ModelSpec, whose: str) -> Iterator[tuple[Callable[[int], bool], str]]:
    for heads in dict.fromkeys(filter(None, spec.layer_heads)):
        yield (
            heads.divides,
            f"{whose} {heads.query} query heads and {heads.kv} KV heads: "
            "it must divide the first, and divide or be a multiple of the second",
        )
    if isinstance(rule := spec.recurrent, DeltaShape):
        yield (
            lambda ranks: rule.key_heads % ranks == 0,
            f"{whose} {rule.key_heads} recurrent heads, which it must divide",
        )
    if grams := spec.grams:
        tables = len(grams.heights)
        yield lambda ranks: ranks <= tables, f"{whose} {tables} n-gram tables, since each rank takes whole ones"
