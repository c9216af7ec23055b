from plait.config.families import Family, qwen2

_SMALL = {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40960,
}

FAMILY = Family(
    ("Qwen3ForCausalLM",),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    presets={
        "qwen3-0.6b": {**_SMALL, "hidden_size": 1024, "intermediate_size": 3072},
        "qwen3-1.7b": {**_SMALL, "hidden_size": 2048, "intermediate_size": 6144},
    },
)
