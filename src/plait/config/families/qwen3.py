from plait.config.families import Family, qwen2

FAMILY = Family(
    ("Qwen3ForCausalLM",),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    presets={
        "qwen3-0.6b": {
            "num_hidden_layers": 28,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "vocab_size": 151936,
            "tie_word_embeddings": True,
            "max_position_embeddings": 40960,
        }
    },
)
