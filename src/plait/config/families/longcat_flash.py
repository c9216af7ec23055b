from dataclasses import replace
from typing import Literal

from plait.config.families import Family, deepseek_v2
from plait.config.fields import Fields
from plait.config.routing import MOST_EXPERTS, Routing, plain_routing
from plait.config.states import GramShape
from plait.protocol.errors import ConfigError


def gram_shape(text: Fields, vocabulary: int, width: int) -> GramShape | None:
    if not (text.has("ngram_vocab_size_ratio") or text.has("oe_vocab_size_ratio")):
        return None
    least = text.positive("ngram_vocab_size_ratio", "oe_vocab_size_ratio") * vocabulary
    longest = text.size("emb_neighbor_num", "oe_neighbor_num", least=2, most=8)
    each = text.size("emb_split_num", "oe_split_num", most=64)
    tables, eos = range(each * (longest - 1)), next(iter(text.ids("eos_token_id")), -1)
    if not 0 <= eos < vocabulary:
        raise ConfigError(f"The n-gram hash needs an 'eos_token_id' of the vocabulary in {text.origin}; restore it.")
    if least >= 1 << 31 or len(tables) > width:
        raise ConfigError(
            f"{text.origin} asks for {len(tables)} n-gram tables of {least:.0f} rows; they need fewer than 2**31 rows, "
            "and a column of the hidden state each."
        )
    heights = tuple(int(least) + 2 * table + 1 for table in tables)
    return GramShape(heights, tuple(2 + table // each for table in tables), eos)


def routing(text: Fields) -> Routing:
    if key := next(filter(text.says, ("oe_ignore_tokens", "ngram_exclude_sp_token")), None):
        raise ConfigError(
            f"{key!r} in {text.origin} has the n-gram hash skip ids, which plait cannot; use another model."
        )
    text.read(Literal["identity"], "zero_expert_type", default="identity")
    return replace(
        plain_routing(text, "expert_ffn_hidden_size"),
        identities=text.count("zero_expert_num", most=MOST_EXPERTS),
        preferences=True,
        renormalize=False,
        scale=text.positive("routed_scaling_factor"),
    )


FAMILY = Family(
    "longcat_flash",
    ("LongcatFlashForCausalLM", "LongcatFlashNgramForCausalLM"),
    defaults={
        **deepseek_v2.LATENT,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "moe_topk": 12,
        "zero_expert_num": 256,
        "routed_scaling_factor": 6.0,
        "rms_norm_eps": 1e-5,
        "vocab_size": 131072,
        "max_position_embeddings": 131072,
        "rope_theta": 1e7,
    },
    latent=True,
    blocks=2,
    routing=routing,
    grams=gram_shape,
    renames={
        r"\.oe_embed_tokens(\d+)\.": r".ngram_embeddings.embedders.\1.",
        r"\.oe_embed_proj(\d+)\.": r".ngram_embeddings.post_projs.\1.",
    },
    presets={
        "longcat-flash-lite": {
            "num_layers": 14,
            "hidden_size": 3072,
            "ffn_hidden_size": 6144,
            "expert_ffn_hidden_size": 1024,
            "num_attention_heads": 32,
            "n_routed_experts": 256,
            "zero_expert_num": 128,
            "max_position_embeddings": 327680,
            "rope_theta": 5e6,
            "ngram_vocab_size_ratio": 78,
            "emb_neighbor_num": 4,
            "emb_split_num": 4,
            "eos_token_id": 2,
        }
    },
)
