from plait.config.families import Family, deepseek_v2

ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True, "n_shared_experts": 1}

FAMILY = Family(
    "deepseek_v3",
    ("DeepseekV3ForCausalLM",),
    defaults={
        **deepseek_v2.LATENT,
        **ROUTING,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096,
    },
    latent=True,
    routing=deepseek_v2.routing,
    predicts=True,
)
