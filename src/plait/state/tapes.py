"""Tapes of the CPU's kernels for small steps, each recorded when a step of its shape first runs."""

from collections.abc import Callable, Iterable

from plait.ops.cpu.memory import Pool
from plait.ops.cpu.tape import Tape
from plait.ops.types import Shape
from plait.state.replays import Outputs, Replays

TAPED_TOKENS = 128  # in a larger step, calling each op from Python is a small share of the time


class Tapes(Replays[Outputs]):
    """Padding would cost as much as tokens, so each shape has its own. Shapes with prompts seldom come twice."""

    KINDS = (False,)

    def __init__(self, largest: Iterable[Shape], run: Callable[[Shape], Outputs]) -> None:
        super().__init__(largest, run)
        self._kinds, self._pool = {(shape.prompts, shape.drafts) for shape in self._largest}, Pool()
        self._passing = Pool()  # for the steps that keep no tape
        self._tapes: dict[Shape, tuple[Tape, Outputs]] = {}

    def __call__(self, shape: Shape) -> Outputs:
        if (outputs := self.replay(shape)) is not None:
            return outputs
        with Tape(self._passing, replayed=False).record():
            return self._run(shape)

    def outputs(self, shape: Shape) -> Outputs:
        return self._tapes[shape][1]

    def replay(self, shape: Shape) -> Outputs | None:
        if found := self._tapes.get(shape):
            found[0].replay()
            self.replays += 1
            return found[1]
        if shape.tokens > TAPED_TOKENS or (shape.prompts, shape.drafts) not in self._kinds:
            return None
        with (tape := Tape(self._pool)).record():
            outputs = self._run(shape)
        self._tapes[shape] = tape, outputs
        return outputs
