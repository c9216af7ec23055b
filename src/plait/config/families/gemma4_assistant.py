from dataclasses import replace

from plait.config.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    architectures=("Gemma4AssistantForCausalLM",),
    presets={},
    assists=("gemma4", "gemma4_unified"),
    outer_keys=("use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k"),
)
