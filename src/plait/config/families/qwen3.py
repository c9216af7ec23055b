from dataclasses import replace

from plait.config.families import Family, qwen2
from plait.config.fields import Fields
from plait.config.routing import Routing, plain_routing


def routing(text: Fields) -> Routing:
    return replace(plain_routing(text), renormalize=text.flag("norm_topk_prob"))


_SMALL = {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40960,
}

FAMILY = Family(
    "qwen3",
    ("Qwen3ForCausalLM",),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    presets={
        "qwen3-0.6b": {**_SMALL, "hidden_size": 1024, "intermediate_size": 3072},
        "qwen3-1.7b": {**_SMALL, "hidden_size": 2048, "intermediate_size": 6144},
    },
)


MOE = Family(
    "qwen3_moe",
    ("Qwen3MoeForCausalLM",),
    defaults={**qwen2.FAMILY.defaults, "max_window_layers": 0},
    built_as="qwen3",
    routing=routing,
    presets={
        "qwen3-30b-a3b": {
            "num_hidden_layers": 48,
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "vocab_size": 151936,
            "max_position_embeddings": 40960,
            "rope_theta": 1e6,
        }
    },
)
