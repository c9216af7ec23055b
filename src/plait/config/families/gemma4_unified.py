from dataclasses import replace

from plait.config.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    architectures=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    defaults={**gemma4.FAMILY.defaults, "sliding_window": 1024, "max_position_embeddings": 262144},
    presets={},
)
