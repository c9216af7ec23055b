"""Sparse latent attention: an indexer picks the tokens that a query sees."""

from dataclasses import dataclass

from plait.config.fields import Fields
from plait.config.states import Paged


@dataclass(frozen=True)
class Indexer:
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
