"""A probed model of transformers', as a `Model`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from plait.config.support import fallback_reach
from plait.fallback.hosted import Hosted
from plait.fallback.probe import probe
from plait.layers.kit import Kit
from plait.state.context import StepContext


class Fallback:
    unused_tensors = ""  # transformers has judged them

    def __init__(self, kit: Kit, whole: Any) -> None:
        self._kit, self._model = kit, Hosted(whole)
        self._reach = min(kit.spec.context_length, fallback_reach(kit.spec))  # a drafter's is its target's
        findings = probe(self._model, kit.spec, self._reach, kit.device)
        self.replayable, self.logits = findings.replayable, self._model.logits
        heads = (own.kv for own in kit.spec.layer_heads if own for _ in range(kit.spec.blocks))
        self._blocks = [
            (place, replace(attend, scales=kit.cache_scales(place, count)))
            for place, count, attend in zip(chain(*kit.memory.places), heads, findings.attends, strict=True)
        ]

    def embed(self, context: StepContext) -> Tensor:
        x: Tensor = self._model.embedding(context.batch.ids.long())
        return x

    def forward(self, x: Tensor, context: StepContext) -> tuple[Tensor, ...]:
        blocks, batch = iter(self._blocks), context.batch

        def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
            place, attend = next(blocks)
            q, k, v = torch.cat([q, k, v], dim=1).split_with_sizes([q.shape[1], k.shape[1], v.shape[1]], dim=1)
            return self._kit.ops.attention(q, (k, v), batch, context.views.kv[place], attend)

        # A drafter, or a step that was queued ahead, may reach past a table of positions.
        positions = batch.places[1].clamp(max=self._reach - 1).long()
        return (self._model.hidden(x, positions, attention),)

    def finish(self, carried: tuple[Tensor, ...], context: StepContext) -> Tensor:
        return carried[0]

    def head(self, pooled: Tensor) -> Tensor:
        if self._kit.spec.task == "classify":
            pooled = self._model.whole.score(pooled.to(self._kit.dtype)).float()
        return pooled
