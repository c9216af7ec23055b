"""How a model's tokens are shared out among its experts."""

from dataclasses import dataclass

from plait.config.fields import Fields, Whole
from plait.protocol.errors import ConfigError

MOST_EXPERTS = 4096
COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_CHOSEN_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk")
_SHARED_WIDTH_KEYS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
)


@dataclass(frozen=True)
class Routing:
    """A token scores every choice, and takes the `chosen` best. Their scores become their weights."""

    experts: int
    width: int  # of each one's MLP
    chosen: int
    identities: int = 0  # further choices, which give back their input
    sigmoid: bool = False  # each choice is scored alone, and not by a softmax over all
    preferences: bool = False  # a bias for each choice counts when choosing, but not when weighing
    groups: int = 1  # of consecutive choices
    kept_groups: int = 1  # a token chooses only within its best
    group_best: int = 1  # a group scores the sum of its best one or two
    renormalize: bool = False  # the weights add up to one, before the scale
    scale: float = 1.0
    shared_width: int = 0  # of an MLP that every token takes
    shared_gate: bool = False  # that MLP's weight is a sigmoid of one more logit, and not 1

    @property
    def choices(self) -> int:
        return self.experts + self.identities

    @property
    def shared(self) -> int:
        """A gated MLP is a sum over its width, so the shared one is cut into so many more experts."""
        return -(-self.shared_width // self.width)

    @property
    def slots(self) -> int:
        return self.chosen + self.shared

    def check(self, text: Fields) -> None:
        size, rest = divmod(self.choices, self.groups)
        if rest or self.kept_groups > self.groups or size < self.group_best:
            raise ConfigError(
                f"{text.origin} keeps {self.kept_groups} of {self.groups} groups ('topk_group', 'n_group'), which its "
                f"{self.choices} experts cannot form; restore the published file."
            )
        if self.chosen > size * self.kept_groups:
            raise ConfigError(
                f"{text.origin} has each token choose {self.chosen} experts, but only {size * self.kept_groups} are on "
                "offer; restore the published file."
            )
        if self.slots > 64:
            raise ConfigError(f"{text.origin} gives each token {self.slots} experts; use a model with 64 at most.")


def plain_routing(text: Fields, width_key: str = "moe_intermediate_size") -> Routing:
    """A softmax whose best scores are renormalized: what the families vary."""
    return Routing(
        experts=text.size(*COUNT_KEYS, most=MOST_EXPERTS),
        width=text.size(width_key),
        chosen=text.size(*_CHOSEN_KEYS),
        renormalize=True,
    )


def expert_shape(text: Fields) -> Routing | None:
    """The sizes alone, of any model's experts."""
    own = Fields({**text.values, **text.section("ffn_config").values}, text.origin)
    counts = own.read(Whole | list[Whole], *COUNT_KEYS, "moe_num_experts", default=0)
    if (experts := _first(counts)) < 2 or not own.flag("enable_moe_block", default=True):
        return None

    def size(*keys: str, default: int) -> int:
        return max(_first(own.read(Whole | list[Whole], *keys, default=default)), 0)

    widths = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size", "ffn_hidden_size")
    width = size(*widths, default=0) or 1
    shared = size("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts", default=0)
    # Llama 4, whose dense layers have a width of their own, shares one expert without saying so.
    shared = size(*_SHARED_WIDTH_KEYS, default=width * (shared or own.has("intermediate_size_mlp")))
    chosen = size(*_CHOSEN_KEYS, "num_experts_per_token", "moe_top_k", "moe_k", default=1)
    return Routing(experts, width, min(chosen, experts), size("zero_expert_num", default=0), shared_width=shared)


def has_experts(text: Fields, layer: int) -> bool:
    """In a model that has any. Past the end of a list, a prediction layer is like the last."""
    if key := next(
        (key for key in ("mlp_layer_types", "moe_layer_freq") if isinstance(text.values.get(key), list)), None
    ):
        return text.read(list[str | int], key, least=1)[: layer + 1][-1] not in ("dense", 0, "0")
    first = text.count("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = text.size("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1, least=0) or 1
    dense = layer < first or layer in text.read(list[int], "mlp_only_layers", default=[])
    return not (dense or (layer + 1) % step or layer % text.size("moe_layer_freq", default=1))


def _first(value: int | list[int]) -> int:
    return value if isinstance(value, int) else next(iter(value), 0)
