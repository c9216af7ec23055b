from dataclasses import dataclass

import torch
from torch import Tensor

from plait.config.rope import Rope
from plait.config.states import Windowed
from plait.layers.kit import Kit
from plait.layers.linear import Contract, Expand
from plait.ops.types import Attend, Norm
from plait.protocol.limits import SLACK
from plait.state.context import StepContext


@dataclass(frozen=True)
class AttentionArgs:
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False


def rotary_table(kit: Kit, rope: Rope) -> Tensor:
    """`Attend.rotary` for every position of the context."""
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=kit.device)
    table = frequencies.new_empty(kit.spec.context_length + SLACK, 2 * len(frequencies))
    if not table.is_meta:
        angles = torch.arange(len(table), dtype=torch.float32, device=kit.device).outer(frequencies)
        torch.cat([angles.cos(), angles.sin()], dim=1, out=table).mul_(rope.scale)
    return table


class Attention:
    """x + attention(norm(x)), over every token or a window, as the layer's state declares."""

    def __init__(self, kit: Kit, name: str, layer: int, norm: Norm, rotary: Tensor, args: AttentionArgs) -> None:
        spec, dim = kit.spec, kit.spec.head_dim
        self._attention = kit.ops.attention
        [self._place] = kit.memory.places[layer]
        state = kit.memory.groups[self._place.group].state
        heads = {"q_proj": spec.heads, "k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
        outputs = {f"{name}.{part}": count * dim for part, count in heads.items()}
        self._qkv = Expand(kit, outputs, norm, bias=args.qkv_bias, unit=dim)
        self._out = Contract(kit, f"{name}.o_proj", spec.heads * dim, spec.hidden_size, bias=args.output_bias, unit=dim)
        self._attend = Attend(
            heads=spec.heads // kit.ranks.count,
            scale=dim**-0.5,
            rotary=rotary,
            window=state.window if isinstance(state, Windowed) else None,
            q_norm=kit.norm(f"{name}.q_norm", dim, norm.eps) if args.qk_norm else None,
            k_norm=kit.norm(f"{name}.k_norm", dim, norm.eps) if args.qk_norm else None,
        )

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        mixed = self._attention(self._qkv(x), context.batch, context.kv[self._place], self._attend)
        return self._out(mixed, residual=x)
