from plait.config.families import Family, deepseek_v2, deepseek_v3

FAMILY = Family(
    "glm4_moe",
    ("Glm4MoeForCausalLM",),
    defaults={
        **deepseek_v3.ROUTING,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
    },
    routing=deepseek_v2.routing,
    predicts=True,
    rotates_part=True,
)
