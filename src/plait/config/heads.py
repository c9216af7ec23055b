"""How many heads each attention layer has, how wide they are, and how ranks share them."""

from dataclasses import dataclass, replace
from typing import Any

from plait.config.fields import Fields, Whole
from plait.config.kinds import ATTENDING, FULL, SLIDING, Kind
from plait.config.latent import LatentShape
from plait.protocol.errors import ConfigError, shown

_QUERY_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KV_KEYS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups")
_DIM_KEYS = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")
_PER_LAYER_KEYS = ("num_key_value_heads", "head_dim")
_WIDEST = 4096


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int  # 1 in latent attention
    key_dim: int
    value_dim: int

    def divides(self, ranks: int) -> bool:
        return not (self.query % ranks or (self.kv % ranks and ranks % self.kv))

    def split(self, ranks: int) -> "Heads":
        """Each rank's share. With fewer KV heads than ranks, they are copied."""
        return replace(self, query=self.query // ranks, kv=max(1, self.kv // ranks))


def hidden_size(text: Fields) -> int:
    return text.size("hidden_size", "n_embd", "d_model", "dim")


def layer_heads(text: Fields, kinds: tuple[Kind, ...], latent: LatentShape | None) -> tuple[Heads | None, ...]:
    """None for a layer that does not attend."""
    if not set(kinds) & set(ATTENDING):
        return (None,) * len(kinds)
    if (layout := text.read(str, "attention_projection_layout", default="fused_qkv")) != "fused_qkv":
        raise ConfigError(f"'attention_projection_layout' in {text.origin} cannot be {shown(layout)}; only fused_qkv.")
    counts = text.each(list[Whole], key, len(kinds)) if text.has(key := "num_attention_heads_per_layer") else None
    query = text.size(*_QUERY_KEYS, default=max(counts)) if counts else text.size(*_QUERY_KEYS)
    if latent:
        shapes = [Heads(query, 1, latent.plain_dim + latent.rotary_dim, latent.value_dim)] * len(kinds)
    else:
        shapes = _by_layer(text, kinds, _usual(text, query))
    if counts:
        shapes = [replace(heads, query=count) for heads, count in zip(shapes, counts, strict=True)]
    attending = tuple(heads if kind in ATTENDING else None for heads, kind in zip(shapes, kinds, strict=True))
    for heads in filter(None, attending):
        if heads.query < 1 or heads.query % heads.kv:
            raise ConfigError(
                f"{text.origin} has {heads.query} query heads, which its {heads.kv} KV heads must divide; "
                f"correct {text.key(*_KV_KEYS) or 'num_key_value_heads'!r}."
            )
    return attending


def _usual(text: Fields, query: int) -> Heads:
    if (width := hidden_size(text)) % query and not text.key(*_DIM_KEYS):
        raise ConfigError(f"{text.origin} has {query} heads, which do not divide its width of {width}; add 'head_dim'.")
    dim = text.size(*_DIM_KEYS, default=width // query, most=_WIDEST)
    kv = text.section("attn_config").size("kv_n_heads", default=text.size(*_KV_KEYS, default=query))
    single = text.flag("multi_query") and not text.flag("new_decoder_architecture")
    return Heads(query, 1 if single else kv, dim, text.count("v_head_dim", most=_WIDEST) or dim)


def _by_layer(text: Fields, kinds: tuple[Kind, ...], usual: Heads) -> list[Heads]:
    if text.has("per_layer_config"):
        return [_changed(usual, own, *_PER_LAYER_KEYS) for own in _per_layer_config(text, len(kinds))]
    if text.has("block_configs"):
        blocks = (block.section("attention") for block in text.sections("block_configs", len(kinds)))
        groups = (block.size("n_heads_in_group", default=0, most=usual.query) for block in blocks)
        return [replace(usual, kv=usual.query // group) if group else usual for group in groups]
    other = text.section("attention_other_setting")
    sliding = Heads(
        text.size("swa_num_attention_heads", default=other.size("num_attention_heads", default=usual.query)),
        text.size("swa_num_key_value_heads", default=other.size("num_attention_groups", default=usual.kv)),
        text.size("swa_head_dim", default=usual.key_dim, most=_WIDEST),
        text.size("swa_v_head_dim", default=usual.value_dim, most=_WIDEST),
    )
    full = _changed(usual, text, "num_global_key_value_heads", "global_head_dim")
    full = full if text.flag("attention_k_eq_v") else replace(full, kv=usual.kv)
    return [{FULL: full, SLIDING: sliding}.get(kind, usual) for kind in kinds]


def _changed(usual: Heads, fields: Fields, kv_key: str, dim_key: str) -> Heads:
    dims = (fields.size(dim_key, default=dim, most=_WIDEST) for dim in (usual.key_dim, usual.value_dim))
    return Heads(usual.query, fields.size(kv_key, default=usual.kv), *dims)


def _per_layer_config(text: Fields, layers: int) -> list[Fields]:
    changes = text.read(dict[str, dict[str, Any]], "per_layer_config")
    if unknown := [index for index in changes if not (index.isascii() and index.isdigit())]:
        raise ConfigError(f"'per_layer_config' in {text.origin} has the key {shown(unknown[0])}; use layer numbers.")
    by_layer = {index.lstrip("0") or "0": change for index, change in changes.items()}
    return [Fields(by_layer.get(str(layer), {}), text.origin) for layer in range(layers)]


def unread_layer_keys(text: Fields) -> list[str]:
    """What `per_layer_config` changes apart from the heads."""
    changes = text.read(dict[str, dict[str, Any]], "per_layer_config", default={})
    return [key for change in changes.values() for key in change if key not in _PER_LAYER_KEYS]
