from functools import partial

from plait.config.families import SINKS, Family
from plait.config.routing import plain_routing

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}

FAMILY = Family(
    "gpt_oss",
    ("GptOssForCausalLM",),
    defaults={
        **SINKS,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attention_bias": True,
        "sliding_window": 128,
        "sliding_window_pattern": 2,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
    },
    routing=partial(plain_routing, width_key="intermediate_size"),
    large_activations=True,
    presets={
        "gpt-oss-20b": {
            "num_hidden_layers": 24,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_attention_heads": 64,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "vocab_size": 201088,
        }
    },
)
