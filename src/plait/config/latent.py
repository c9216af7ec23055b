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
    return LatentShape(text.size("kv_lora_rank"), plain, rotary, text.count("v_head_dim") or plain)


@dataclass(frozen=True)
class Indexer:
    """In sparse latent attention, it picks the tokens that a query sees."""

    heads: int
    dim: int  # of the key that it stores for each token
    picks: int
    present: tuple[bool, ...]  # in each layer; the others reuse the pick before

    @property
    def state(self) -> Paged:
        return Paged(1, self.dim, planes=1)


def read_indexer(text: Fields, layers: int) -> Indexer | None:
    if not text.has("index_topk"):
        return None
    sizes = text.size("index_n_heads", default=1), text.size("index_head_dim", default=128), text.size("index_topk")
    return Indexer(*sizes, tuple(_present(text, layers)))


def _present(text: Fields, layers: int) -> list[bool]:
    shared_by = text.size("cli_factor", default=1)
    every, offset = text.size("index_topk_freq", default=1), text.size("index_skip_topk_offset", default=2)
    if text.has("indexer_types"):
        return [word != "shared" for word in text.each(list[str], "indexer_types", layers)]
    if shared_by > 1:
        return [layer % shared_by == 0 for layer in range(layers)]
    if text.has("index_topk_pattern"):
        return [letter != "S" for letter in text.each(str | list[str], "index_topk_pattern", layers)]
    return [max(layer - offset + 1, 0) % every == 0 for layer in range(layers)]
