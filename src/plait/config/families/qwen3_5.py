from dataclasses import replace

from plait.config.families import Family, qwen3
from plait.config.fields import Fields
from plait.config.recurrent import gated_delta
from plait.config.routing import Routing


def _routing(text: Fields) -> Routing:
    shared = text.size("shared_expert_intermediate_size", least=0)
    return replace(qwen3.routing(text), shared_width=shared, shared_gate=True)


FAMILY = Family(
    "qwen3_5",
    ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    defaults={
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    built_as="qwen3_5",
    recurrent=gated_delta,
    predicts=True,
    rotates_part=True,
    presets={"qwen3.5-9b": {"max_position_embeddings": 262144, "rope_theta": 1e7}},
)


MOE = replace(
    FAMILY,
    name="qwen3_5_moe",
    architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    defaults={
        **FAMILY.defaults,
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    routing=_routing,
    presets={"qwen3.5-35b-a3b": {"max_position_embeddings": 262144, "rope_theta": 1e7}},
)
NEXT = replace(
    MOE,
    name="qwen3_next",
    architectures=("Qwen3NextForCausalLM",),
    defaults={
        **MOE.defaults,
        "num_hidden_layers": 48,
        "intermediate_size": 5632,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "vocab_size": 151936,
    },
    presets={},
)
