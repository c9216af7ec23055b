"""CUDA graphs for small steps, keyed by the kind of step and a bucket of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from plait.config.logs import Meter
from plait.ops.types import Shape
from plait.protocol.limits import GRAPHED_DECODES, PROMPT_BUCKETS
from plait.state.dry_run import dry_run, is_dry
from plait.state.replays import Outputs, Replays

_DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, GRAPHED_DECODES + 1, 32))


def bucketed(largest: Shape) -> list[Shape]:
    """The shapes that serve every small step of this kind."""
    buckets = PROMPT_BUCKETS if largest.prompts else _DECODE_BUCKETS
    return [
        replace(largest, tokens=tokens, decodes=min(tokens, largest.decodes) if largest.prompts else tokens)
        for tokens in buckets[: bisect_left(buckets, largest.tokens) + 1]
    ]


class Graphs(Replays[Outputs]):
    """`run` must do no harm on an empty layout."""

    KINDS = (False, True)

    def __init__(self, largest: Iterable[Shape], run: Callable[[Shape], Outputs]) -> None:
        super().__init__(largest, run)
        self._buckets = {(shape.prompts, shape.drafts): bucketed(shape) for shape in self._largest}
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        if not (shapes := [shape for shapes in self._buckets.values() for shape in shapes]):
            return
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        shapes.sort(key=lambda shape: -shape.tokens)  # smaller ones reuse the largest's memory
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            with dry_run():  # also readies torch's kernels and libraries, which capturing cannot do
                for shape in shapes:
                    run(shape)
            meter = Meter(f"Capturing {len(shapes)} graphs", len(shapes))
            for shape in shapes:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._graphs[shape] = graph, run(shape)
                finally:
                    graph.capture_end()
                meter.advance()
        torch.cuda.synchronize()

    def outputs(self, shape: Shape) -> Outputs:
        return self._graphs[shape][1]

    def replay(self, shape: Shape) -> Outputs | None:
        """None if the step is too large for any graph, or must launch no kernel."""
        buckets = [] if is_dry() else self._buckets.get((shape.prompts, shape.drafts), [])
        if (index := bisect_left(buckets, shape.tokens, key=lambda bucket: bucket.tokens)) == len(buckets):
            return None
        if shape.keys > buckets[index].keys:
            return None
        graph, outputs = self._graphs[buckets[index]]
        graph.replay()
        self.replays += 1
        return outputs
