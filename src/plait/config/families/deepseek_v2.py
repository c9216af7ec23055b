from dataclasses import replace
from typing import Literal

from plait.config.families import Family
from plait.config.fields import Fields
from plait.config.routing import Routing, plain_routing
from plait.protocol.errors import ConfigError


def routing(text: Fields) -> Routing:
    plain = plain_routing(text)
    method = text.read(Literal["greedy", "group_limited_greedy", "noaux_tc"], "topk_method")
    groups = 1 if method == "greedy" else text.size("n_group", default=1, most=64)
    return replace(
        plain,
        sigmoid=text.read(Literal["softmax", "sigmoid"], "scoring_func") == "sigmoid",
        preferences=method == "noaux_tc",
        groups=groups,
        kept_groups=1 if groups == 1 else text.size("topk_group"),
        group_best=2 if method == "noaux_tc" and groups > 1 else 1,
        renormalize=text.flag("norm_topk_prob"),
        scale=text.positive("routed_scaling_factor", default=1),
        shared_width=plain.width * text.count("n_shared_experts"),
    )


def _own_routing(text: Fields) -> Routing:
    if text.flag("norm_topk_prob"):  # its authors' code, transformers and vLLM would each do something else
        raise ConfigError(f"'norm_topk_prob' in {text.origin} has no agreed meaning in DeepSeek-V2; set it to false.")
    return routing(text)


LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

FAMILY = Family(
    "deepseek_v2",
    ("DeepseekV2ForCausalLM",),
    defaults={**LATENT, "topk_method": "greedy", "scoring_func": "softmax", "n_shared_experts": 2},
    latent=True,
    routing=_own_routing,
    presets={
        "deepseek-v2-lite": {
            "num_hidden_layers": 27,
            "hidden_size": 2048,
            "intermediate_size": 10944,
            "num_attention_heads": 16,
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
            "n_routed_experts": 64,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1408,
            "vocab_size": 102400,
            "max_position_embeddings": 163840,
        }
    },
)
