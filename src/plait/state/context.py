"""What a layer is told about the step that it runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.config.memory import Place
from plait.config.states import Recurrent
from plait.ops.types import Batch, PagedKV, States, Table
from plait.protocol.limits import Limits
from plait.state.arena import Arena, reserve
from plait.state.table import TokenTable


@dataclass(frozen=True)
class Views:
    """Every layer's state, a drafter's too; and the target's again, with each group's layers stacked."""

    kv: Mapping[Place, PagedKV]
    recurrent: Mapping[Place, tuple[States, ...]]  # one for each declared buffer
    kv_stacks: Sequence[States]
    recurrent_stacks: Sequence[tuple[States, ...]]


@dataclass(frozen=True)
class StepContext:
    batch: Batch
    views: Views
    table: Table


def layer_views(arena: Arena, tables: TokenTable, limits: Limits) -> Views:
    kv: dict[Place, PagedKV] = {}
    recurrent: dict[Place, tuple[States, ...]] = {}
    kv_stacks, recurrent_stacks = [], []
    targets = {place for layer in arena.plan.places for place in layer}
    for index, (group, table) in enumerate(zip(arena.plan.groups, tables.pages, strict=True)):
        stacks, places = arena.stacks(index), [Place(index, layer) for layer in range(group.layers)]
        own = slice(len(targets.intersection(places)))
        if isinstance(group.state, Recurrent):
            logs = [
                _log(stack, buffer.logged, limits) for stack, buffer in zip(stacks, group.state.buffers, strict=True)
            ]
            whole = [States(stack, table, log) for stack, log in zip(stacks, logs, strict=True)]
            recurrent |= {place: _layers(whole, place.index) for place in places}
            recurrent_stacks += [_layers(whole, own)] if own.stop else []
        else:
            [stack] = stacks  # [pages, layers, planes, heads, PAGE, head_dim]
            kv |= {place: PagedKV(stack[:, place.index, 0], stack[:, place.index, -1], table) for place in places}
            kv_stacks += [States(stack[:, own].flatten(2, 3), table)] if own.stop else []
    return Views(kv, recurrent, kv_stacks, recurrent_stacks)


def _log(stack: Tensor, record: tuple[int, ...], limits: Limits) -> Tensor | None:
    if not limits.drafts.depth:
        return None
    shape = (limits.rows + 1, stack.shape[1], limits.drafts.nodes, *record)
    return reserve(math.prod(shape) * stack.element_size(), stack.device).view(stack.dtype).view(shape)


def _layers(stacks: Sequence[States], which: int | slice) -> tuple[States, ...]:
    return tuple(States(s.buffer[:, which], s.table, None if s.log is None else s.log[:, which]) for s in stacks)
