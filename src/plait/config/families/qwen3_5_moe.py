from dataclasses import replace

from plait.config.families import qwen3_5, qwen3_moe
from plait.config.fields import Fields
from plait.config.routing import Routing


def routing(text: Fields) -> Routing:
    shared = text.size("shared_expert_intermediate_size", least=0)
    return replace(qwen3_moe.routing(text), shared_width=shared, shared_gate=True)


FAMILY = replace(
    qwen3_5.FAMILY,
    architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    defaults={
        **qwen3_5.FAMILY.defaults,
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    routing=routing,
    presets={"qwen3.5-35b-a3b": {"max_position_embeddings": 262144, "rope_theta": 1e7}},
)
