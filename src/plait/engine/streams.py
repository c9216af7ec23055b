"""Submits a call's requests and gives their updates. A stream aborts whatever is unfinished when it is closed."""

import asyncio
import re
import threading
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from weakref import WeakValueDictionary

from plait.engine.client import Client, Sink
from plait.engine.intake import Intake
from plait.engine.meter import Meter
from plait.engine.reply import Reply, Update
from plait.protocol.errors import EngineError, RequestError
from plait.protocol.messages import Failed, Vocabulary
from plait.protocol.request import Output, joined
from plait.text.grammar import refusal
from plait.text.trial import Trials

_WOKEN_AT_ONCE, _PAUSE_SECONDS = 32, 0.001  # so many streams take about as long to write
_FEW_STREAMS, _SHORT_BACKLOG = 4, 64  # within both, writing every update takes a few milliseconds at most
_NUMBER = re.compile(r"_\d+\Z")

_Unfinished = dict[int, tuple[int, Reply]]  # by key, with each one's number in its call


class Streams:
    def __init__(self, client: Client, intake: Intake, queue_limit: int | None) -> None:
        self.meter, self.queue_limit = Meter(), queue_limit
        self._client, self._intake = client, intake
        self._open = defaultdict[str | None, set[Reply]](set)  # of coroutines, by each name that `interrupt` takes
        self._readers: set[asyncio.Event] = set()
        self._wakers = WeakValueDictionary[asyncio.AbstractEventLoop, _Waker]()
        self._trials: Trials | None = None
        self._preparing = threading.Lock()

    def prepare_for_grammars(self) -> Trials:
        """Writing out the vocabulary holds the interpreter for a moment, so a server does it as it starts."""
        with self._preparing:
            if self._trials is None:
                tokenizer, ends = self._intake.tokenizer, sorted(self._intake.ends)
                size = self._intake.known_tokens
                self._client.teach(Vocabulary(tokenizer.backend.to_str(), size, ends))
                self._trials = Trials(tokenizer.markers, size, min(ends, default=0))
            return self._trials

    def close(self) -> None:
        if self._trials:
            self._trials.close()

    def check_room(self, samples: int = 1) -> None:
        self._client.check()
        if self.queue_limit is None:
            return
        if samples > (room := self.queue_limit + self._intake.limits.rows):
            raise RequestError(f"The request has {samples} samples, but the engine holds {room}; split it up.")
        if self._client.unfinished + samples > room:
            raise EngineError(f"The request queue is full, at {self.queue_limit}; try again shortly.")

    def vet(self, replies: list[Reply]) -> None:
        """Refuses grammars that do not compile. It comes before `updates`."""
        for trial in self._begin_trials(replies):
            if cause := trial.result():
                raise refusal(cause)

    async def async_vet(self, replies: list[Reply]) -> None:
        for trial in self._begin_trials(replies):
            # Shielded, since other requests may wait for the same trial.
            if cause := trial.result() if trial.done() else await asyncio.shield(asyncio.wrap_future(trial)):
                raise refusal(cause)

    def interrupt(self, rid: str | None) -> None:
        """Ends the call of that name, or one of its samples, or else all. Their callers get what they have so far."""
        for reply in (replies := self._open.get(rid, set())):
            reply.interrupted = True  # in case its grammar is still on trial
        self._client.interrupt([reply.request.key for reply in replies])

    def updates(self, replies: list[Reply]) -> Generator[Update, None, None]:
        queue = SimpleQueue[Output | Failed]()
        with self._submitted(replies, queue.put) as unfinished:
            while unfinished:
                yield from self._apply([queue.get()], unfinished)

    async def async_updates(self, replies: list[Reply], merged: bool = True) -> AsyncGenerator[list[Update], None]:
        """The first list is empty, and says that the requests were taken.

        If `merged`, a reader that has fallen behind gets one update for each reply, and so catches up.
        """
        loop, arrived, backlog = asyncio.get_running_loop(), asyncio.Event(), deque[Output | Failed]()
        waker = self._wakers.setdefault(loop, _Waker(loop))

        def sink(item: Output | Failed) -> _Waker:
            backlog.append(item)
            if len(backlog) == 1:
                waker.due.append(arrived)
            return waker

        with self._opened(replies, arrived):
            await self.async_vet(replies)
            with self._submitted(replies, sink) as unfinished:
                yield []
                while unfinished:
                    if not backlog:
                        arrived.clear()
                        await arrived.wait()
                    else:
                        await asyncio.sleep(0)  # or one stream could hold the event loop
                    if backlog:
                        behind = merged and (len(self._readers) > _FEW_STREAMS or len(backlog) > _SHORT_BACKLOG)
                        yield self._apply([backlog.popleft() for _ in range(len(backlog) if behind else 1)], unfinished)

    async def finish(self, replies: list[Reply]) -> None:
        async for _ in self.async_updates(replies):
            pass

    def _begin_trials(self, replies: list[Reply]) -> Iterator[Future[str]]:
        """One at a time, so that a call with many grammars leaves room for others, and stops at its first refusal."""
        for grammar in {reply.request.grammar for reply in replies if reply.request.guided}:
            self._client.check()
            trials = self.prepare_for_grammars()
            if grammar:
                yield trials.begin(grammar)

    @contextmanager
    def _opened(self, replies: list[Reply], reader: asyncio.Event) -> Generator[None, None, None]:
        self._readers.add(reader)
        for name, reply in _by_name(replies):
            self._open[name].add(reply)
        try:
            yield
        finally:
            self._readers.remove(reader)
            for name, reply in _by_name(replies):
                (named := self._open[name]).discard(reply)
                if not named:
                    self._open.pop(name, None)

    @contextmanager
    def _submitted(self, replies: list[Reply], sink: Sink) -> Generator[_Unfinished, None, None]:
        self.check_room(len(replies))
        unfinished = {reply.request.key: (number, reply) for number, reply in enumerate(replies)}
        try:
            self._client.submit([reply.request for reply in replies], sink)
            if early := [reply.request.key for reply in replies if reply.interrupted]:
                self._client.interrupt(early)
            yield unfinished
        finally:
            self._client.abort(unfinished)
            for _, reply in unfinished.values():
                self.meter.end(reply)

    def _apply(self, items: Iterable[Output | Failed], unfinished: _Unfinished) -> list[Update]:
        outputs, updates, failure = defaultdict(list), [], None
        for item in items:
            if isinstance(item, Failed):
                failure = item
            elif item.key in unfinished:  # or it ran on past a stop string
                outputs[item.key].append(item)
        for key, own in outputs.items():
            number, reply = unfinished[key]
            first_token, latency = len(reply.tokens), reply.latency
            updates.append(Update(number, reply, first_token, *reply.update(joined(own))))
            self.meter.record(reply, first_token, latency)
            if reply.finish:
                del unfinished[key]
                self._client.abort([key])
                self.meter.end(reply)
        if failure and unfinished:
            raise EngineError(failure.message)
        return updates


def _by_name(replies: list[Reply]) -> Iterator[tuple[str | None, Reply]]:
    """A reply answers to its own name, its prompt's and its call's, and to None."""
    for reply in replies:
        prompt = _NUMBER.sub("", reply.name)
        yield from ((name, reply) for name in {reply.name, prompt, _NUMBER.sub("", prompt), None})


class _Waker:
    """Sets the events of one loop from another thread. One call for each would cost more than writing the token."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due = deque[asyncio.Event]()
        self._loop, self._setting = loop, False

    def __call__(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._begin)

    def _begin(self) -> None:
        if not self._setting:
            self._set_some()

    def _set_some(self) -> None:
        """A loop that never pauses starves new connections, and the threads that bring outputs and tokenize."""
        for _ in range(min(len(self.due), _WOKEN_AT_ONCE)):
            self.due.popleft().set()
        self._setting = bool(self.due)
        if self._setting:
            self._loop.call_later(_PAUSE_SECONDS, self._set_some)
