from dataclasses import dataclass

import torch
from torch import Tensor

from plait.config.rope import Rope
from plait.config.states import Borrowed, Recurrent, SharedFrom, Windowed, stored_state
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around, Contract, Expand, projection, side_by_side
from plait.layers.splits import Cut
from plait.layers.weights import Weight, sections
from plait.ops.types import Attend
from plait.protocol.limits import SLACK
from plait.state.context import StepContext


@dataclass(frozen=True)
class AttentionArgs:
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: Norms | None = None
    norms_span_heads: bool = False  # each is over its whole projection, and not over one head
    v_norm: bool = False
    k_is_v: bool = False  # V comes from K's projection, before K's weighted norm and rotation
    gated: bool = False  # each head of Q is followed by a sigmoid gate for its output
    scale: float | None = None  # of the scores; None: head_dim ** -0.5
    cap: float | None = None
    sinks: bool = False
    fused: str | None = None  # the one module in which a checkpoint holds Q, K and V

    def __call__(self, kit: Kit, name: str, layer: int, around: Around, rotary: Tensor | None) -> "Attention":
        return Attention(kit, name, layer, around, rotary, self)


def rotary_tables(kit: Kit) -> list[Tensor | None]:
    """Each layer's `Attend.rotary`, for every position of the context."""
    tables = {rope: _rotary_table(kit, rope) for rope in set(kit.spec.ropes) if rope}
    return [tables[rope] if rope else None for rope in kit.spec.ropes]


def _rotary_table(kit: Kit, rope: Rope) -> Tensor:
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=kit.device)
    table = frequencies.new_empty(kit.spec.context_length + SLACK, 2 * len(frequencies))
    if not table.is_meta:
        angles = torch.arange(len(table), dtype=torch.float32, device=kit.device).outer(frequencies)
        torch.cat([angles.cos(), angles.sin()], dim=1, out=table).mul_(rope.scale)
    return table


class Attention:
    """A block that attends to every token, to a window, or to another layer's cache, as its layer's state declares."""

    def __init__(
        self, kit: Kit, name: str, layer: int, around: Around, rotary: Tensor | None, args: AttentionArgs
    ) -> None:
        spec = kit.spec
        state, rope = stored_state(spec.layers, layer), spec.ropes[layer]
        assert rope and rotary is not None and not isinstance(state, Recurrent)
        self._ops, self._dim, self._gated = kit.ops, (dim := state.head_dim), args.gated
        [self._place] = kit.memory.places[layer]
        stores = not isinstance(spec.layers[layer][0], SharedFrom | Borrowed)
        per_head, others = dim * (1 + args.gated), (["k_proj"] if args.k_is_v else ["k_proj", "v_proj"]) * stores
        weights = [projection(kit, f"{name}.q_proj", spec.heads * per_head, per_head)]
        weights += [projection(kit, f"{name}.{part}", state.heads * dim, dim) for part in others]
        weights = sections(f"{name}.{args.fused}.weight", weights) if args.fused else weights
        self._qkv = Expand(kit, weights, around.before, bias=args.qkv_bias)
        by_head, self._spanning = args.qk_norms, None
        if args.qk_norms and args.norms_span_heads:
            by_head, self._spanning = None, _SpanningNorms(args.qk_norms, name, (spec.heads, state.heads), dim)
        self._heads = [width // dim for width in self._qkv.widths]
        self._out = Contract(kit, f"{name}.o_proj", spec.heads * dim, around, Cut(dim), bias=args.output_bias)
        self._attend = Attend(
            scale=args.scale or dim**-0.5,
            rotary=rotary,
            reach=rope.reach,
            window=state.window if isinstance(state, Windowed) else None,
            q_norm=by_head(f"{name}.q_norm", dim) if by_head else None,
            k_norm=by_head(f"{name}.k_norm", dim) if by_head and stores else None,
            v_norm=args.v_norm,
            cap=args.cap,
            sinks=kit.load([Weight(f"{name}.sinks", (spec.heads,), 0)], torch.float32) if args.sinks else None,
            scales=kit.cache_scales(self._place, state.heads, name if stores else None),
        )

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        qkv = self._spanning(self._qkv(x)) if self._spanning else self._qkv(x)
        q, *kv = qkv.view(len(x), -1, self._dim).split_with_sizes(self._heads, dim=1)
        q, gate = (q[:, ::2], q[:, 1::2]) if self._gated else (q, None)
        cache = context.views.kv[self._place]
        mixed = self._ops.attention(q, (kv[0], kv[-1]) if kv else None, context.batch, cache, self._attend)
        return self._out(mixed if gate is None else self._ops.activate(gate, "sigmoid", mixed), residual=x)


class _SpanningNorms:
    """Of all of Q's heads together, and of all of K's."""

    def __init__(self, norms: Norms, name: str, heads: tuple[int, int], dim: int) -> None:
        self._ops, self._ranks, self._across = norms.kit.ops, norms.kit.ranks, norms.kit.together(self._across_ranks)
        self._norms = norms(f"{name}.q_norm", heads[0] * dim, dim), norms(f"{name}.k_norm", heads[1] * dim, dim)
        queries, keys = (len(norm.weight) for norm in self._norms)
        self._widths = [queries, keys, keys]

    def __call__(self, qkv: Tensor) -> Tensor:
        if self._ranks.count > 1:
            return self._across(qkv)
        q, k, v = qkv.split_with_sizes(self._widths, dim=1)
        q, k = map(self._ops.norm, (q, k), self._norms)
        joined: Tensor = self._ops.pause(side_by_side, q, k, v)  # the attention op takes all three from one buffer
        return joined

    def _across_ranks(self, qkv: Tensor) -> Tensor:
        """The mean of the ranks' means is the whole one, also where each KV head is on several ranks."""
        parts = qkv.split_with_sizes(self._widths, dim=1)[:2]
        own = torch.stack([part.float().square().mean(1, keepdim=True) for part in parts])  # [2, tokens, 1]
        for part, total, norm in zip(parts, self._ranks.reduce(own), self._norms, strict=True):
            part.copy_(part * (total / self._ranks.count + norm.eps).rsqrt() * norm.weight)
        return qkv
