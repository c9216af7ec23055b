"""How callers reach the step loop; and the library's way, a thread of their own process."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Protocol

from plait.config.blueprint import Blueprint
from plait.protocol.messages import Command, Event, Failed, Stop, Submit
from plait.runner.early import brief_spinning, wake_gpu
from plait.runner.threads import release_team

_LAST_SECONDS = 15  # for a failed engine's thread, which a hung device may never let go


class Link(Protocol):
    def start(self, blueprint: Blueprint, deliver: Callable[[Event], None]) -> None:
        """Begins loading, and returns at once. `deliver` is called from another thread."""
        ...

    def proceed(self) -> None:
        """The callers' side is sound. A load that closing cannot cut short reads no weights before this."""
        ...

    def send(self, command: Command) -> None:
        """Never blocks, and may be called from any thread or finalizer."""
        ...

    def close(self) -> None: ...


@contextmanager
def signals_deferred() -> Iterator[None]:
    """For starting a link: one that an interrupt has left half started cannot be closed."""
    caught: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other is ever interrupted
        kinds = [kind for kind in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(kind))]
        handlers = {kind: signal.signal(kind, lambda number, _: caught.append(number)) for kind in kinds}
    try:
        yield
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
        for number in caught:
            signal.raise_signal(number)


class ThreadLink:
    """With the loop in its own thread, callers share batches, and an interrupt never lands inside a step."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._wanted: Future[None] = Future()
        self._failed = False

    def start(self, blueprint: Blueprint, deliver: Callable[[Event], None]) -> None:
        wake_gpu(blueprint.config.device)
        with brief_spinning():
            import torch

        from plait.engine.loop import run_engine

        def send(event: Event) -> None:
            self._failed |= isinstance(event, Failed)
            deliver(event)

        def run() -> None:
            run_engine(blueprint, self._inbox, send, self._wanted.result)
            gc.collect()  # graphs and their owners refer to each other
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

        self._thread = threading.Thread(target=run, name="plait-engine", daemon=True)
        self._thread.start()

    def proceed(self) -> None:
        self._wanted.set_result(None)

    def send(self, command: Command) -> None:
        if isinstance(command, Submit):
            release_team()
        self._inbox.put(command)

    def close(self) -> None:
        self._wanted.cancel()
        self.send(Stop())
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_LAST_SECONDS if self._failed else None)
