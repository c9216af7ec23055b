from plait.config.families import Family

COMMON = {  # to every generation
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}

FAMILY = Family(
    "gemma2",
    ("Gemma2ForCausalLM",),
    defaults={
        **COMMON,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    large_activations=True,
    needs_bos=True,
    presets={"gemma-2-2b": {}},
)
