from plait.config.families import Family, gemma2

FAMILY = Family(
    "gemma3",
    ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    defaults={
        **gemma2.COMMON,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    large_activations=True,
    needs_bos=True,
    presets={
        "gemma-3-1b": {
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "sliding_window": 512,
            "vocab_size": 262144,
            "max_position_embeddings": 32768,
        }
    },
)
