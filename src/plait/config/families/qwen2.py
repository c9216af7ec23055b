from plait.config.families import Family

FAMILY = Family(
    "qwen2",
    ("Qwen2ForCausalLM",),
    {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768},
)
