from functools import partial

from plait.config.families import Family
from plait.config.routing import plain_routing

FAMILY = Family(
    ("MixtralForCausalLM",),
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    routing=partial(plain_routing, width_key="intermediate_size"),
    renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
)
