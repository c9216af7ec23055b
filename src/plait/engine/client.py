"""The callers' side of a link: sends requests, and routes each output to whoever waits for it."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue

from plait.engine.link import Link
from plait.protocol.errors import ConfigError, EngineError
from plait.protocol.messages import Abort, Event, Failed, Flush, Flushed, Load, Progress, Ready, Submit, Vocabulary
from plait.protocol.request import Output, Request

# It may give back what wakes its reader, to be called once for a whole step and not for each output.
Sink = Callable[[Output | Failed], Callable[[], None] | None]


class Client:
    """Takes no lock, because a stream that is garbage collected aborts its requests from anywhere."""

    def __init__(self, link: Link) -> None:
        self.keys = count()
        self.ready: Future[Ready] = Future()
        self.load, self.used_slabs = Load(), 0
        self.steps = 0  # that have run requests
        self.failure: Failed | None = None
        self._link, self._process = link, os.getpid()
        self._sinks: dict[int, Sink] = {}
        self._flushes: dict[int, Callable[[Flushed | Failed], None]] = {}

    @property
    def unfinished(self) -> int:
        return len(self._sinks)

    def check(self) -> None:
        if os.getpid() != self._process:  # a fork has no step loop, so it would wait for ever
            raise EngineError("An engine serves only the process that made it; make a new one after forking.")
        if self.failure is not None:
            raise EngineError(self.failure.message)

    def submit(self, requests: list[Request], sink: Sink) -> None:
        self._sinks.update((request.key, sink) for request in requests)
        self.check()  # only now, so that a failure is either seen here or sent to the sink
        self._link.send(Submit(requests))

    def abort(self, keys: Iterable[int]) -> None:
        if running := [key for key in keys if self._sinks.pop(key, None)]:
            self._link.send(Abort(running))

    def interrupt(self, keys: list[int]) -> None:
        """Unlike `abort`, for someone else's requests, whose callers get what there is."""
        self._link.send(Abort(keys, reported=True))

    def teach(self, vocabulary: Vocabulary) -> None:
        self._link.send(vocabulary)

    def flush_cache(self) -> bool:
        key, answers = next(self.keys), SimpleQueue[Flushed | Failed]()
        self._flushes[key] = answers.put
        self.check()
        self._link.send(Flush(key))
        if isinstance(answer := answers.get(), Failed):
            raise EngineError(answer.message)
        return answer.done

    def deliver(self, event: Event) -> None:
        if self.failure is not None:
            return
        match event:
            case Progress(outputs, load, used_slabs):
                self.load, self.used_slabs, wakers = load, used_slabs, set()
                self.steps += bool(load.running or outputs)
                for output in outputs:
                    if sink := (self._sinks.pop if output.finish else self._sinks.get)(output.key, None):
                        wakers.add(sink(output))
                for wake in filter(None, wakers):
                    wake()
            case Ready():
                self.ready.set_result(event)
            case Flushed(key):
                self._flushes.pop(key)(event)
            case Failed(message, refused):
                self.failure = event
                if not self.ready.done():
                    self.ready.set_exception((ConfigError if refused else EngineError)(message))
                for waiting in {*self._sinks.copy().values(), *self._flushes.copy().values()}:
                    if wake_up := waiting(event):
                        wake_up()

    def close(self) -> None:
        self.deliver(Failed("The engine has been shut down; make a new one."))
        self._link.close()
