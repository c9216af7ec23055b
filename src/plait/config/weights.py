"""The language model's weights, counted from its config. For a model that plait does not build it is an estimate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from plait.config.activation import activation_name
from plait.config.fields import Fields, Whole
from plait.config.heads import Heads
from plait.config.kinds import FULL, MLP, MOE, RECURRENT
from plait.config.memory import ITEM_BYTES
from plait.config.routing import Routing, expert_shape, has_experts
from plait.config.spec import ModelSpec
from plait.config.states import DeltaShape

Role = Literal["embedding", "head", "table", "vector", "small", "attention", "recurrent", "mlp", "shared", "experts"]

_EVERY_RANK = 1 << 30
_MODULES: dict[Role, tuple[str, ...]] = {  # as checkpoints name one, for those that a quantization may apply to
    "attention": ("self_attn.o_proj.", "mixer.o_proj."),
    "recurrent": ("linear_attn.out_proj.", "mixer.out_proj."),
    "mlp": ("mlp.down_proj.", "mixer.down_proj."),
    "shared": ("mlp.shared_experts.down_proj.", "mlp.shared_expert.down_proj.", "mixer.shared_experts.down_proj."),
    "experts": ("mlp.experts.0.down_proj.", "mixer.experts.0.down_proj."),
}
_WIDTH_KEYS = (
    *("intermediate_size_mlp", "dense_intermediate_size", "ffn_hidden_size", "intermediate_size"),
    *("n_inner", "ffn_dim", "hidden_dim", "d_ff", "decoder_ffn_dim"),
)


@dataclass(frozen=True)
class Matrices:
    role: Role  # a token looks up a row of an embedding or a table, and is multiplied by the others
    outputs: int
    inputs: int
    count: int = 1
    ways: int = _EVERY_RANK  # the most parts that ranks can cut each into
    chance: float = 1.0  # that a token is multiplied by one
    layer: int | None = None

    @property
    def numbers(self) -> int:
        return self.outputs * self.inputs * self.count


def count_weights(spec: ModelSpec) -> list[Matrices]:
    experts = expert_shape(spec.fields)
    weights = list(_outside_layers(spec))
    for layer in range(len(spec.kinds)):
        weights += [replace(own, layer=layer) for own in _layer(spec, layer, experts)]
    return weights


def stored_bytes(spec: ModelSpec, weights: Matrices, ranks: int = 1) -> float:
    """On each rank."""
    each: float | None = None
    if (quantization := spec.quantization) and weights.role in _MODULES:
        beside = weights.role == "experts" and spec.fields.flag("enable_moe_block")  # an MLP, and not inside one
        modules = ("experts.0.down_proj.",) if beside else _MODULES[weights.role]
        names = [f"model.layers.{weights.layer}.{module}" for module in modules]
        each = None if any(map(quantization.skips, names)) else quantization.weight_bytes(names[0])
    elif quantization and quantization.head_format and weights.role == "head":
        each = quantization.head_format.weight_bytes
    # Ranks take whole tables, and the one with the most decides.
    share = -(-weights.count // ranks) / weights.count if weights.role == "table" else 1 / min(ranks, weights.ways)
    return weights.numbers * (each or ITEM_BYTES[spec.dtype]) * share


def _outside_layers(spec: ModelSpec) -> Iterator[Matrices]:
    text, width, vocabulary = spec.fields, spec.hidden_size, spec.vocab_size
    # transformers used to leave this key out where it was true.
    tied = text.flag("tie_word_embeddings", default=spec.family is None)
    if spec.task == "generate":
        yield Matrices("head", vocabulary, width)
    if not (spec.task == "generate" and tied) and not spec.assists:
        yield Matrices("embedding", vocabulary, width)
    if spec.task == "classify" and not spec.causal:
        yield Matrices("small", width, width, ways=1)
    if text.has("n_positions") or not spec.causal:
        rows = text.size("n_positions", "max_position_embeddings", default=0)
        yield Matrices("embedding", rows + text.count("type_vocab_size"), width, ways=1)
    if own := text.count("hidden_size_per_layer_input") * len(spec.kinds):
        yield from (Matrices("embedding", vocabulary, own), Matrices("small", own, width, ways=1))
    if spec.assists:
        yield Matrices("small", width, text.size("backbone_hidden_size"), count=3, ways=1)
        if text.flag("use_ordered_embeddings"):
            yield Matrices("small", text.size("num_centroids", default=2048), width, ways=1)
    if grams := spec.grams:
        yield Matrices("table", sum(grams.heights) // (tables := len(grams.heights)), width // tables, tables)
        yield Matrices("small", width, width)


def _layer(spec: ModelSpec, layer: int, experts: Routing | None) -> Iterator[Matrices]:
    text, kind, width = spec.fields, spec.kinds[layer], spec.hidden_size
    halves = spec.blocks // text.size("loop_num", default=1)
    if heads := spec.layer_heads[layer]:
        yield from (replace(own, count=own.count * halves) for own in _attention(spec, layer, heads))
    elif kind == RECURRENT:
        yield from _recurrent(spec)
    # Where some layers are only an MLP, the others are only a mixer.
    mixers_only = not text.has("block_configs") and not {MLP, MOE}.isdisjoint(spec.kinds)
    routed = experts if (kind == MOE if mixers_only else has_experts(text, spec.follows + layer)) else None
    if routed:
        yield from _experts(spec, routed)
    if kind == MLP or halves > 1 or text.flag("enable_moe_block") or not (routed or mixers_only):
        yield Matrices("mlp", _mlp_width(spec, layer), width, _projections(text) * halves)
    if own := text.count("hidden_size_per_layer_input"):
        yield Matrices("small", own, width, count=2, ways=1)
    sandwiched = text.has("query_pre_attn_scalar")
    yield Matrices("vector", width, 1, (4 if sandwiched else 2 if spec.causal else 13) * halves, ways=1)  # with biases


def _attention(spec: ModelSpec, layer: int, heads: Heads) -> Iterator[Matrices]:
    text, width = spec.fields, spec.hidden_size
    queries = heads.query * heads.key_dim * (1 + text.flag("attn_output_gate"))
    yield Matrices("attention", width, heads.query * heads.value_dim)
    if rank := text.count("q_lora_rank"):
        yield Matrices("attention", rank, width, ways=1)
    yield Matrices("attention", queries, rank or width)
    if latent := spec.latent:
        yield Matrices("attention", latent.state.head_dim, width, ways=1)
        yield Matrices("small", heads.query * (latent.plain_dim + latent.value_dim), latent.rank)
    elif spec.owners[layer] == layer and not spec.assists:
        one = text.flag("attention_k_eq_v") and spec.kinds[layer] == FULL
        yield Matrices("attention", heads.kv * (heads.key_dim + heads.value_dim * (not one)), width, ways=heads.kv)
    if (indexer := spec.indexer) and indexer.present[layer]:
        yield Matrices("attention", indexer.heads * indexer.dim, rank or width, ways=1)
    if text.flag("attention_bias"):
        yield Matrices("vector", queries + 2 * heads.kv * heads.key_dim + width, 1)


def _recurrent(spec: ModelSpec) -> Iterator[Matrices]:
    rule, width = spec.recurrent, spec.hidden_size
    assert rule
    if not isinstance(rule, DeltaShape):
        yield Matrices("recurrent", rule.projected, width)
        return
    values = rule.heads * rule.value_dim
    yield Matrices("recurrent", rule.key_heads * rule.key_dim, width, count=2)
    yield Matrices("recurrent", values, width, count=3)  # V, the gate, and the way back
    yield Matrices("small", 2 * rule.heads, width)
    yield Matrices("vector", rule.channels, rule.taps)
    yield from (Matrices("small", rule.seeds, width, ways=1), Matrices("small", rule.channels * rule.taps, rule.seeds))


def _experts(spec: ModelSpec, routing: Routing) -> Iterator[Matrices]:
    text, width, each = spec.fields, spec.hidden_size, _projections(spec.fields)
    inputs = text.size("moe_latent_size", "routed_expert_hidden_size", default=width)
    yield Matrices("experts", routing.width, inputs, each * routing.experts, chance=routing.chosen / routing.choices)
    yield Matrices("shared", routing.width, width, each * routing.shared)
    yield Matrices("small", routing.choices + 2 * inputs * (inputs != width), width, ways=1)
    if text.has("swiglu_limit") and text.flag("attention_bias"):
        yield Matrices("vector", 2 * routing.width + width, routing.experts)


def _mlp_width(spec: ModelSpec, layer: int) -> int:
    text, width = spec.fields, spec.hidden_size
    if text.has("block_configs"):
        own = text.sections("block_configs", len(spec.kinds))[layer].section("ffn")
        return 0 if own.flag("no_op") else int(own.positive("ffn_mult", default=4) * width * 2 / 3)
    key = text.key(*_WIDTH_KEYS)
    if key and isinstance(text.values[key], list):
        return max(int(text.each(list[Whole], key, len(spec.kinds))[layer]), 0)
    doubled = spec.owners[layer] != layer and text.flag("use_double_wide_mlp")
    return text.size(*_WIDTH_KEYS, default=4 * width, least=0) * (1 + doubled)


def _projections(text: Fields) -> int:
    """Of an MLP: three if it has a gate. With a GELU, it has one where the norms are RMS norms."""
    name = activation_name(text)
    if "gelu" in name or name == "relu":
        return 3 if text.key("hidden_activation", "rms_norm_eps") else 2
    return 2 if name in ("relu2", "xielu") else 3
