"""How a model's tokens are shared out among its experts."""

from dataclasses import dataclass

from plait.config.fields import Fields
from plait.protocol.errors import ConfigError

MOST_EXPERTS = 4096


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
        experts=text.size("n_routed_experts", "num_local_experts", "num_experts", most=MOST_EXPERTS),
        width=text.size(width_key),
        chosen=text.size("num_experts_per_tok", "top_k_experts", "moe_topk"),
        renormalize=True,
    )
