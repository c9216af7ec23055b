"""Records a step's jobs, so that it and later steps of its shape each take one call.

Jobs hold addresses, and read lengths, positions and pages from the tables there, so a tape serves any such step.
"""

import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait.ops.cpu.memory import Pool

_QUERIES = frozenset(("__get__", "__len__", "data_ptr", "dim", "element_size", "numel", "size", "stride"))
_VIEWS = frozenset((
    "__getitem__", "chunk", "expand", "flatten", "narrow", "permute", "reshape", "select", "split", "split_with_sizes",
    "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view",
))  # fmt: skip
_THREAD = threading.local()

Run = Callable[["array[int]"], None]


class Tape:
    """Jobs wait until a pause or the end of the recording, so that even the first run wakes the threads only once."""

    def __init__(self, pool: Pool, replayed: bool = True) -> None:
        """One that will not be `replayed` keeps nothing, and is not checked: that takes longer than all else."""
        self.pool, self._replayed = pool, replayed
        self.calls: list[Callable[[], object]] = []  # runs of jobs, and the pauses between them
        self._waiting: partial[None] | None = None

    @contextmanager
    def record(self) -> Iterator[None]:
        _THREAD.tape = self
        try:
            with _OnlyOps() if self._replayed else nullcontext():
                yield
        finally:
            _THREAD.tape = None
        self._catch_up()

    def replay(self) -> None:
        for call in self.calls:
            call()

    def add(self, run: Run, job: "array[int]") -> None:
        self._waiting = self._waiting or partial(run, array("q"))
        self._waiting.args[0].extend(job)

    def pause(self, work: "partial[Any]") -> Any:
        """Later jobs hold the result's address, so one that is neither None nor an argument is copied there."""
        _THREAD.tape = None
        self._catch_up()
        result = work()
        stays = any(result is own for own in (None, *work.args))
        kept = result if stays else self.pool.take(result.shape, result.dtype).copy_(result)
        if self._replayed:
            self.calls.append(work if stays else lambda: kept.copy_(work()))
        _THREAD.tape = self
        return kept

    def _catch_up(self) -> None:
        if jobs := self._waiting:
            self._waiting = None
            jobs()
            if self._replayed:
                self.calls.append(jobs)


def recording() -> Tape | None:
    return getattr(_THREAD, "tape", None)


def new(dtype: torch.dtype, *shape: int) -> Tensor:
    """Room for an op's result."""
    tape = recording()
    return tape.pool.take(shape, dtype) if tape else torch.empty(shape, dtype=dtype)


def pause(work: Callable[..., Any], *arguments: Any) -> Any:
    tape = recording()
    return tape.pause(partial(work, *arguments)) if tape else work(*arguments)


class _OnlyOps(TorchFunctionMode):
    """Whatever torch computed or read while a tape recorded would be missing from every replay."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (name := func.__name__) in _QUERIES or not recording() or (name in _VIEWS and _is_view(result, *args)):
            return result
        raise RuntimeError(f"A tape cannot record torch's {name}; compute through an op, or inside ops.pause.")


def _is_view(result: Any, source: Tensor, index: Any = None, *others: Any) -> bool:
    if any(isinstance(part, Tensor) for part in (index if isinstance(index, tuple) else (index,))):
        return False
    return not isinstance(result, Tensor) or result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
