from plait.config.families import Family
from plait.config.fields import Fields
from plait.config.states import DeltaShape
from plait.protocol.errors import ConfigError


def delta_shape(text: Fields) -> DeltaShape:
    key_heads, heads = (text.size(f"linear_num_{part}_heads", most=4096) for part in ("key", "value"))
    key_dim, value_dim = text.size("linear_key_head_dim", most=256), text.size("linear_value_head_dim", most=4096)
    if heads % key_heads:
        raise ConfigError(f"{text.origin} has {heads} linear value heads, which its {key_heads} key heads must divide.")
    channels = 2 * key_heads * key_dim + heads * value_dim
    return DeltaShape(
        key_heads, heads, key_dim, value_dim, channels, text.size("linear_conv_kernel_dim", least=2, most=16)
    )


FAMILY = Family(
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
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    recurrent=delta_shape,
    predicts=True,
    rotates_part=True,
    presets={"qwen3.5-9b": {"max_position_embeddings": 262144, "rope_theta": 1e7}},
)
