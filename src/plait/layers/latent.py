"""Latent attention, under the tensor names that its families share."""

from dataclasses import replace

from torch import Tensor

from plait.config.rope import latent_sharpening
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around, Contract, Expand, projection
from plait.layers.splits import Cut
from plait.layers.weights import Weight
from plait.ops.types import Attend, Latent, Norm
from plait.protocol.errors import ConfigError
from plait.state.context import StepContext

_EPS = 1e-6  # of the two inner norms, whatever the config says of the others


class LatentAttention:
    """Ranks split the heads, and each has the whole latent. `gains` multiply the queries and the latent."""

    def __init__(
        self,
        kit: Kit,
        name: str,
        layer: int,
        around: Around,
        rotary: Tensor | None,
        block: int = 0,
        gains: tuple[float, float] = (1, 1),
    ) -> None:
        spec, fields, shape, norms = kit.spec, kit.spec.fields, kit.spec.latent, Norms(kit, _EPS)
        assert shape and rotary is not None
        self._ops, self._place = kit.ops, kit.memory.places[layer][block]
        self._dim, made = shape.plain_dim + shape.rotary_dim, shape.plain_dim + shape.value_dim
        bias, queries = (
            fields.flag("attention_bias"),
            projection(kit, f"{name}.q_proj", spec.heads * self._dim, self._dim),
        )
        self._queries = None
        if rank := fields.count("q_lora_rank"):
            second = replace(queries, name=f"{name}.q_b_proj.weight", shape=(queries.shape[0], rank))
            self._queries = Expand(kit, [second], norms(f"{name}.q_a_layernorm", rank))
            queries = Weight(f"{name}.q_a_proj.weight", (rank, spec.hidden_size))
        elif bias:
            raise ConfigError(f"'attention_bias' in {fields.origin} needs a 'q_lora_rank'; use another model.")
        latents = Weight(f"{name}.kv_a_proj_with_mqa.weight", (shape.state.head_dim, spec.hidden_size))
        self._in = Expand(kit, [queries, latents], around.before, bias=bias)
        self._out = Contract(
            kit, f"{name}.o_proj", spec.heads * shape.value_dim, around, Cut(shape.value_dim), bias=bias
        )
        scale = gains[0] * latent_sharpening(fields) * self._dim**-0.5
        self._layer = Latent(
            shape,
            Attend(scale, rotary, shape.rotary_dim // 2, scales=kit.cache_scales(self._place, 1, name)),
            fields.flag("rope_interleave", default=True),
            Norm(norms(f"{name}.kv_a_layernorm", shape.rank).weight.float().mul_(gains[1]), _EPS),
            kit.load([Weight(f"{name}.kv_b_proj.weight", (spec.heads * made, shape.rank), 0, made)]).unflatten(
                0, (-1, made)
            ),
        )

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        q, kv = self._in(x).split_with_sizes(self._in.widths, dim=1)
        q = (self._queries(q) if self._queries else q).view(len(x), -1, self._dim)
        return self._out(self._ops.latent(q, kv, context.batch, context.views.kv[self._place], self._layer), residual=x)
