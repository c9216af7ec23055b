"""What a recurrent layer keeps, for each kind of rule that a config's keys point to."""

from dataclasses import dataclass

from plait.config.fields import Fields
from plait.config.heads import hidden_size
from plait.config.states import Buffer, DeltaShape, Recurrent
from plait.protocol.errors import ConfigError


@dataclass(frozen=True)
class OtherRule:
    """One that plait does not run, by the numbers that a memory plan needs."""

    numbers: int  # of its state
    channels: int  # of its convolution
    taps: int
    projected: int  # the outputs of its projections in, and the inputs of the one out

    @property
    def state(self) -> Recurrent:
        buffers = Buffer((self.numbers,), "float32"), Buffer((self.channels * (self.taps - 1),))
        return Recurrent(tuple(buffer for buffer in buffers if buffer.shape[0]))


def gated_delta(text: Fields) -> DeltaShape:
    key_heads, heads = (text.size(f"linear_num_{part}_heads", most=4096) for part in ("key", "value"))
    key_dim, value_dim = text.size("linear_key_head_dim", most=256), text.size("linear_value_head_dim", most=4096)
    if heads % key_heads:
        raise ConfigError(f"{text.origin} has {heads} linear value heads, which its {key_heads} key heads must divide.")
    channels = 2 * key_heads * key_dim + heads * value_dim
    return DeltaShape(
        key_heads, heads, key_dim, value_dim, channels, text.size("linear_conv_kernel_dim", least=2, most=16)
    )


def other_rule(text: Fields) -> OtherRule:
    width = hidden_size(text)
    taps = text.size("conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim", "conv_L_cache", default=4, least=2)
    if text.has("conv_L_cache"):  # a gated convolution and no more
        return OtherRule(0, width, taps, 4 * width)
    if depth := text.size("ssm_state_size", "mamba_d_state", "state_size", default=0):  # Mamba
        inner = text.size("mamba_num_heads", default=0) * text.size("mamba_head_dim", default=0)
        inner = inner or int(width * text.positive("mamba_expand", "expand", default=2))
        channels = inner + 2 * depth * text.size("n_groups", "mamba_n_groups", "mamba_num_groups", default=0)
        return OtherRule(inner * depth, channels, taps, 2 * inner + channels)
    # Some kind of linear attention, with a matrix for each head.
    linear = text.section("linear_attn_config")
    heads = linear.size("num_heads", default=text.size("linear_num_value_heads", "num_attention_heads", default=1))
    dim = linear.size("head_dim", default=text.size("linear_value_head_dim", "head_dim", default=width // heads))
    return OtherRule(heads * dim * dim, 3 * heads * dim, taps, 5 * heads * dim)
