"""What a layer is told about the step that it runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from plait.config.memory import Place
from plait.config.states import Recurrent
from plait.ops.types import Batch, PagedKV
from plait.state.arena import Arena
from plait.state.table import TokenTable


@dataclass(frozen=True)
class StepContext:
    batch: Batch
    kv: Mapping[Place, PagedKV]


def paged_views(arena: Arena, tables: TokenTable) -> dict[Place, PagedKV]:
    views = {}
    for place in {place for layer in arena.plan.places for place in layer}:
        if not isinstance(arena.plan.groups[place.group].state, Recurrent):
            [planes] = arena.views(place)  # [pages, planes, heads, PAGE, head_dim]
            views[place] = PagedKV(planes[:, 0], planes[:, -1], tables.pages[place.group])
    return views
