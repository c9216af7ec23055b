from dataclasses import replace
from typing import Any

from plait.config.families import Family, gemma2
from plait.config.routing import plain_routing


def _preset(layers: int, width: int, inner: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return {
        **shape,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "final_logit_softcapping": 30,
        **more,
    }


_SMALL = {"hidden_size_per_layer_input": 256}
_LARGE = {"attention_k_eq_v": True, "sliding_window": 1024, "max_position_embeddings": 262144}
_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}

FAMILY = Family(
    "gemma4",
    ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    defaults={
        **gemma2.COMMON,
        "num_hidden_layers": 30,
        "vocab_size": 262144,
        "max_position_embeddings": 131072,
        "global_head_dim": 512,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    },
    built_as="gemma4",
    routing=lambda text: plain_routing(text) if text.flag("enable_moe_block") else None,
    large_activations=True,
    needs_bos=True,
    presets={
        "gemma-4-e2b": _preset(
            35, 1536, 6144, 8, 1, **_SMALL, sliding_window_pattern=5, num_kv_shared_layers=20, use_double_wide_mlp=True
        ),
        "gemma-4-e4b": _preset(42, 2560, 10240, 8, 2, **_SMALL, num_kv_shared_layers=18),
        "gemma-4-12b": _preset(48, 3840, 15360, 16, 8, **_LARGE, num_global_key_value_heads=1),
        "gemma-4-26b-a4b": _preset(30, 2816, 2112, 16, 8, **_LARGE, **_EXPERTS, num_global_key_value_heads=2),
        "gemma-4-31b": _preset(60, 5376, 21504, 32, 16, **_LARGE, num_global_key_value_heads=4),
    },
)
UNIFIED = replace(
    FAMILY,
    name="gemma4_unified",
    architectures=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    defaults={**FAMILY.defaults, "sliding_window": 1024, "max_position_embeddings": 262144},
    presets={},
)
ASSISTANT = replace(
    FAMILY,
    name="gemma4_assistant",
    architectures=("Gemma4AssistantForCausalLM",),
    built_as="gemma4_assistant",
    presets={},
    assists=(FAMILY.name, UNIFIED.name),
    outer_keys=("use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k"),
)
UNIFIED_ASSISTANT = replace(
    ASSISTANT,
    name="gemma4_unified_assistant",
    architectures=("Gemma4UnifiedAssistantForCausalLM",),
    defaults=UNIFIED.defaults,
)
