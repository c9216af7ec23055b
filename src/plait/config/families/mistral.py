from plait.config.families import Family

FAMILY = Family(
    ("MistralForCausalLM",),
    {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
)
