"""The shape of latent attention, whose heads all make their keys and values from one cached vector."""

from dataclasses import dataclass

from plait.config.fields import Fields
from plait.config.states import Paged


@dataclass(frozen=True)
class LatentShape:
    rank: int  # of the latent
    plain_dim: int  # of a head's query and key, without the part that turns
    rotary_dim: int  # of that part, whose key is the same for all heads and is cached after the latent
    value_dim: int

    @property
    def state(self) -> Paged:
        return Paged(1, self.rank + self.rotary_dim, planes=1)

    def absorbing_is_cheaper(self, readers: float) -> bool:
        """Whether keys that this many queries read are best left as latents, by the count of products."""
        expanded = self.plain_dim + self.value_dim
        return readers * (2 * self.rank - expanded) < self.rank * expanded


def latent_shape(text: Fields) -> LatentShape | None:
    if not (text.has("kv_lora_rank") and text.flag("use_mla", default=True)):
        return None
    rotary = 0 if text.flag("use_mla_nope") else text.size("qk_rope_head_dim", least=0)
    plain = text.size("qk_nope_head_dim")
    return LatentShape(text.size("kv_lora_rank"), plain, rotary, text.size("v_head_dim", default=0, least=0) or plain)
