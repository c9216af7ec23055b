"""Sends a workload to a server, at a rate and a concurrency, and sums up what came back."""

import asyncio
import random
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import uvloop

from plait.bench.client import Client, Completion, Failure, Target, TimedOut
from plait.bench.workloads import Workload, sized

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Point:
    """One run of a workload. Tokens and latencies are those of the completed requests."""

    model: str
    workload: str
    concurrency: int | None
    rate: float | None
    seconds: float
    completed: int
    failures: dict[str, int]  # requests by cause, the commonest first
    short_replies: int  # completed with fewer tokens than were asked for
    stand_in_replies: int  # whose ids the server kept to itself, so that the next turn held random ones
    prompt_tokens: int
    output_tokens: int
    tokens_per_second: float  # of output
    cached_share: float | None
    first_token_ms: dict[str, float]  # "p50" and so on; empty if there was nothing to measure
    inter_token_ms: dict[str, float]
    end_to_end_ms: dict[str, float]
    client_busy: float  # the share of one core that sending and reading took


def measure_load(
    target: Target, workload: Workload, concurrency: int | None = None, rate: float | None = None
) -> Point:
    """Conversations arrive at `rate` a second, or all at once, and at most `concurrency` are under way.

    Every call has new prompts. A request that fails is counted; only a failure to find the model is raised.
    """

    async def measure() -> Point:
        async with aclosing(Client(target)) as client:
            model = target.model or await client.first_model()
            return await _Load(client, model, workload, target.vocabulary).measure(concurrency, rate)

    return uvloop.run(measure())


def warm_up(target: Target) -> Target:
    """Sends one short request, so that a wrong address, key or field shows at once. Fills in the model's name."""
    try:
        point = measure_load(target, sized(1, (8, 8), (4, 4)))
        if point.failures:
            raise Failure(next(iter(point.failures)))
    except Failure as failure:
        raise Failure(
            f"A first request to {target.url} failed ({str(failure).rstrip('.')}); "
            "check that the server is ready, and --url, --api-key and --extra-body."
        ) from None
    return replace(target, model=point.model)


def arrivals(count: int, rate: float | None) -> list[float]:
    """Seconds from the start. The seed is fixed so that every server, and every rate, meets the same bursts."""
    draw = random.Random(0)
    return list(accumulate((draw.expovariate(rate) if rate else 0.0 for _ in range(count - 1)), initial=0.0))


class _Load:
    def __init__(self, client: Client, model: str, workload: Workload, vocabulary: int) -> None:
        self._client, self._model, self._workload = client, model, workload
        # Unseeded, so that no earlier point or command has left these prompts in the server's cache.
        self._ids = random.Random().sample(range(vocabulary), vocabulary)
        self._texts = [
            [[self._ids[token % vocabulary] for token in text] for text in turn.texts] for turn in workload.turns
        ]
        self._done: list[Completion] = []
        self._failures: Counter[str] = Counter()
        self._short = self._stand_ins = 0
        self._timed_out = False

    async def measure(self, concurrency: int | None, rate: float | None) -> Point:
        count = len(self._texts[0])
        places = asyncio.Semaphore(concurrency or count)
        started, busy = time.perf_counter(), time.thread_time()
        async with asyncio.TaskGroup() as conversations:
            for index, arrival in enumerate(arrivals(count, rate)):
                if not self._timed_out:
                    await asyncio.sleep(started + arrival - time.perf_counter())
                await places.acquire()
                conversations.create_task(self._converse(index)).add_done_callback(lambda _: places.release())
        return self._point(concurrency, rate, time.perf_counter() - started, time.thread_time() - busy)

    async def _converse(self, index: int) -> None:
        turns, history = self._workload.turns, list[int]()
        for number, turn in enumerate(turns):
            later = len(turns) - number - 1
            if self._timed_out:  # or a stuck server would take a timeout for every request
                self._failures["not sent, since an earlier request timed out"] += 1 + later
                return
            history += self._texts[number][index]
            fields = {"model": self._model, "prompt": history, "max_tokens": turn.outputs[index], "ignore_eos": True}
            fields |= {"temperature": self._workload.temperature, "return_token_ids": True if later else None}
            try:
                reply = await self._client.complete(fields)
            except Failure as failure:
                self._timed_out |= isinstance(failure, TimedOut)
                self._failures += {str(failure): 1, "not sent, since the turn before failed": later}
                return
            self._done.append(reply)
            self._short += reply.output_tokens < turn.outputs[index]
            if later:
                self._stand_ins += not reply.token_ids
                history += reply.token_ids or random.choices(self._ids, k=reply.output_tokens)

    def _point(self, concurrency: int | None, rate: float | None, seconds: float, busy: float) -> Point:
        done = self._done
        prompts, outputs = sum(reply.prompt_tokens for reply in done), sum(reply.output_tokens for reply in done)
        cached = [reply.cached_tokens for reply in done if reply.cached_tokens is not None]
        return Point(
            model=self._model,
            workload=self._workload.name,
            concurrency=concurrency,
            rate=rate,
            seconds=seconds,
            completed=len(done),
            failures=dict(self._failures.most_common()),
            short_replies=self._short,
            stand_in_replies=self._stand_ins,
            prompt_tokens=prompts,
            output_tokens=outputs,
            tokens_per_second=outputs / seconds,
            cached_share=sum(cached) / prompts if cached and prompts else None,
            first_token_ms=percentiles([(reply.chunks[0][0], 1) for reply in done if reply.chunks]),
            inter_token_ms=percentiles([gap for reply in done for gap in token_gaps(reply.chunks)]),
            end_to_end_ms=percentiles([(reply.seconds, 1) for reply in done]),
            client_busy=busy / seconds,
        )


def token_gaps(chunks: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """A chunk of n tokens stands for n gaps, each an nth of the wait for it."""
    return [((now - before) / count, count) for (before, _), (now, count) in pairwise(chunks) if count]


def percentiles(samples: list[tuple[float, float]]) -> dict[str, float]:
    """In milliseconds, of seconds with their weights."""
    if not samples:
        return {}
    seconds, weights = np.array(sorted(samples)).T
    reached = weights.cumsum()
    return {f"p{p}": 1000 * float(seconds[reached.searchsorted(reached[-1] * p / 100)]) for p in PERCENTILES}
