from plait.config.families import Family

FAMILY = Family(
    "phi3",
    ("Phi3ForCausalLM",),
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    rotates_part=True,
)
