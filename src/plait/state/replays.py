"""What graphs and tapes have in common: a pass that runs again without Python."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, TypeVar

from plait.ops.types import Shape

Outputs = TypeVar("Outputs")


class Replays(Generic[Outputs]):
    """This one replays nothing. A replay's outputs are good only until the next replay."""

    KINDS: ClassVar[tuple[bool, ...]] = ()  # by whether a step has prompts, those that it can replay

    def __init__(self, largest: Iterable[Shape], run: Callable[[Shape], Outputs]) -> None:
        """`largest` has a shape for each kind of step that is to be replayed."""
        self.replays = 0
        self._largest, self._run = list(largest), run

    def __call__(self, shape: Shape) -> Outputs:
        outputs = self.replay(shape)
        return self._run(shape) if outputs is None else outputs

    def outputs(self, shape: Shape) -> Outputs:
        """Where the replay of exactly that shape leaves them."""
        raise KeyError(shape)

    def replay(self, shape: Shape) -> Outputs | None:
        """None, with nothing run, if it has no replay for such a step."""
        return None
