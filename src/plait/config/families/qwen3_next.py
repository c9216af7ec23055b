from dataclasses import replace

from plait.config.families import qwen3_5_moe

FAMILY = replace(
    qwen3_5_moe.FAMILY,
    architectures=("Qwen3NextForCausalLM",),
    defaults={
        **qwen3_5_moe.FAMILY.defaults,
        "num_hidden_layers": 48,
        "intermediate_size": 5632,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "vocab_size": 151936,
    },
    presets={},
)
