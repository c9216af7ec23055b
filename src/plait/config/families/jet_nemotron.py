from collections.abc import Collection
from typing import Any

from plait.config.families import Family
from plait.config.fields import Fields
from plait.config.states import DeltaShape


def jet_settings(text: Fields) -> Fields:
    return text.section("efficient_attention_config").section("jet")


def delta_shape(text: Fields) -> DeltaShape:
    jet = jet_settings(text)
    heads, key_dim = jet.size("num_heads", most=4096), jet.size("head_dim", most=256)
    value_dim = int(key_dim * jet.within("expand_v", 2 / key_dim, 16))
    channels, taps = heads * value_dim, jet.size("conv_size", least=2, most=16)
    seeds = channels // jet.size("dconv_generator_reduction", most=channels)
    return DeltaShape(heads, heads, key_dim, value_dim, channels, taps, seeds)


def _preset(layers: int, full: Collection[int], sliding: Collection[int], window: int, **jet: float) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "layer_types": ["attn" if i in full else "swa" if i in sliding else "jet" for i in range(layers)],
        "efficient_attention_config": {
            "jet": {"conv_size": 4, "dconv_generator_reduction": 8, **jet},
            "swa": {"window_size": window},
        },
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }


FAMILY = Family(
    "jet_nemotron",
    ("JetNemotronForCausalLM",),
    defaults={"max_position_embeddings": 32768},
    recurrent=delta_shape,
    presets={
        "jet-nemotron-2b": {
            **_preset(28, (14, 19), (20, 21), 1152, num_heads=12, head_dim=96, expand_v=2.6666666667),
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "num_attention_heads": 12,
            "max_position_embeddings": 131072,
        },
        "jet-nemotron-4b": {
            **_preset(36, (17, 20, 32), (5, 16, 19, 21, 22, 25, 27), 2048, num_heads=16, head_dim=128, expand_v=2),
            "hidden_size": 2048,
            "intermediate_size": 11008,
            "num_attention_heads": 16,
        },
    },
)
