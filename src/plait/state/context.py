"""What a layer is told about the step that it runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from plait.config.memory import Place
from plait.config.states import Recurrent
from plait.ops.types import Batch, PagedKV, States
from plait.state.arena import Arena
from plait.state.table import TokenTable


@dataclass(frozen=True)
class Views:
    """Every layer's state."""

    kv: Mapping[Place, PagedKV]
    recurrent: Mapping[Place, tuple[States, ...]]  # one for each declared buffer


@dataclass(frozen=True)
class StepContext:
    batch: Batch
    views: Views


def layer_views(arena: Arena, tables: TokenTable) -> Views:
    kv, recurrent = {}, {}
    for place in {place for layer in arena.plan.places for place in layer}:
        buffers, table = arena.views(place), tables.pages[place.group]
        if isinstance(arena.plan.groups[place.group].state, Recurrent):
            recurrent[place] = tuple(States(buffer, table) for buffer in buffers)
        else:
            [planes] = buffers  # [pages, planes, heads, PAGE, head_dim]
            kv[place] = PagedKV(planes[:, 0], planes[:, -1], table)
    return Views(kv, recurrent)
