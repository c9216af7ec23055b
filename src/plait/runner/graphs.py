"""CUDA graphs for small steps, keyed by a bucket of tokens and by whether prompts are present."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from plait.ops.types import Shape
from plait.protocol.limits import Limits

_DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))
_PROMPT_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536)

Outputs = TypeVar("Outputs")


def graph_shapes(limits: Limits) -> list[Shape]:
    decodes = min(limits.rows * (1 + limits.drafts), limits.step_tokens)
    shapes = []
    for buckets, most, prompts in ((_DECODE_BUCKETS, decodes, False), (_PROMPT_BUCKETS, limits.step_tokens, True)):
        for tokens in buckets[: bisect_left(buckets, most) + 1]:
            shapes.append(Shape(tokens, min(tokens, decodes) if prompts else tokens, prompts, limits.drafts > 0))
    return shapes


class Graphs(Generic[Outputs]):
    """The graphs share their memory, so a replay's outputs are good only until the next replay."""

    def __init__(self, shapes: list[Shape], run: Callable[[Shape], Outputs]) -> None:
        self.replays = 0
        self._buckets = {prompts: [s.tokens for s in shapes if s.prompts == prompts] for prompts in (False, True)}
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        if not shapes:
            return
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape in sorted(shapes, key=lambda shape: -shape.tokens):  # smaller ones reuse the largest's memory
                run(shape)  # compiles and loads its kernels, which capturing cannot do
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._graphs[shape.tokens, shape.prompts] = graph, run(shape)
                finally:
                    graph.capture_end()
        torch.cuda.synchronize()

    def replay(self, tokens: int, prompts: bool) -> Outputs | None:
        """None if the step is too large for any graph."""
        buckets = self._buckets[prompts]
        if (index := bisect_left(buckets, tokens)) == len(buckets):
            return None
        graph, outputs = self._graphs[buckets[index], prompts]
        graph.replay()
        self.replays += 1
        return outputs
