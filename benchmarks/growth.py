"""The host's time and memory for each token, at a usual size and at ten times it. Both should stay flat.

    python benchmarks/growth.py [WORDS]

All of `Engine` runs as it does on a GPU, but a stand-in takes the model's steps in no time, so that what is left is the
cost of checking, scheduling, caching, detokenizing and reporting. WORDS picks the cases whose names hold them.

    python benchmarks/growth.py --limits

What it costs `plait serve`, under a cap on its memory, to refuse input past each of its limits.
"""

import asyncio
import gc
import json
import random
import sys
import threading
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial, reduce
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import psutil
import torch
from soak import presets, serving, write_model

from plait import Engine
from plait.config.blueprint import Blueprint
from plait.config.sizing import choose_limits
from plait.protocol.request import Logprob, Request
from plait.protocol.step import StepPlan, StepResult

Engines = Callable[..., Engine]  # gives the engine with these options
Work = Callable[[], int]  # gives the tokens that it has served
CAP = 1 << 30  # bytes that the server may gain
IDS_ONLY = {"skip_tokenizer_init": True}
LETTERS = range(300, 1000)  # the tokens that are short words


class InstantRunner:
    runs_ahead, device = True, torch.device("cpu")
    holding = threading.Lock()  # whoever has it holds up every step

    def __init__(self, blueprint: Blueprint, **_: Any) -> None:
        self.arena = SimpleNamespace(plan=blueprint.memory)
        self.limits = choose_limits(blueprint, gpu=True, free=1 << 40, weights=0)
        self._requests: dict[int, Request] = {}
        self._steps = 0

    def forward(self, plan: StepPlan) -> None:
        self._requests.update((join.row, join.request) for join in plan.joins)
        self._rows = [plan.rows[index] for index in plan.samples]

    def sample(self, masks: None) -> Any:
        with self.holding:
            self._steps += 1
        token = LETTERS[self._steps % len(LETTERS)]
        asking = {row: options for row in self._rows if (options := self._requests[row].logprobs)}
        logprobs = {row: [Logprob(token, -1.0, [(-1.0, token)] * options.top, [])] for row, options in asking.items()}
        result = StepResult([[token] for _ in self._rows], logprobs)
        return SimpleNamespace(result=lambda: result)


@contextmanager
def instant_engines() -> Iterator[Engines]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        write_model(presets()["small-hybrid"] | {"max_position_embeddings": 1 << 20}, folder)
        stack.enter_context(patch("plait.engine.loop.load_runner", InstantRunner))
        usual = {"load_format": "dummy", "device": "cpu", "max_total_tokens": 1 << 20}
        yield cache(lambda **options: stack.enter_context(Engine(folder, **usual | options)))


def random_prompts(number: int, tokens: int) -> list[list[int]]:
    return [random.choices(LETTERS, k=tokens) for _ in range(number)]


def ask(engine: Engine, prompts: list[list[int]], tokens: int, **keywords: Any) -> Any:
    return engine.generate(None, {"max_new_tokens": tokens}, prompts, **keywords)


def long_prompts(engines: Engines, size: int) -> Work:
    """Each comes twice, so it is stored and then found."""
    engine, texts = engines(), ["".join(random.choices("abc ", k=size)) for _ in range(8)]
    return lambda: sum(len(engine.generate(texts, {"max_new_tokens": 1})) * size for _ in range(2))


def waiting_prompt(engines: Engines, size: int) -> Work:
    """A prompt whose first half is cached waits for memory, while another request decodes. Its tokens count."""
    engine, [first, running] = engines(max_total_tokens=3 * size, **IDS_ONLY), random_prompts(2, size * 5 // 4)
    ask(engine, [first], 1)
    return lambda: len(ask(engine, [running, first * 2], size // 4)) * size // 4


def long_reply(engines: Engines, size: int, stream: str = "", logprobs: bool = False, **params: Any) -> Work:
    engine = engines(incremental_streaming_output=True) if stream == "new" else engines()
    asked = {"stream": bool(stream), "return_logprob": logprobs, "top_logprobs_num": 5}

    def work() -> int:
        deque(engine.chat([{"role": "user", "content": "Hi"}], {"max_new_tokens": size, **params}, **asked), maxlen=0)
        return size

    return work


def long_queue(engines: Engines, size: int, priorities: int = 1) -> Work:
    engine, prompts = engines(**IDS_ONLY), random_prompts(size, 8)
    return lambda: len(ask(engine, prompts, 2, priority=random.choices(range(priorities), k=size))) * 10


def aborted_queue(engines: Engines, size: int, how: str) -> Work:
    """Of calls that would never end, all but one of which wait. Their prompts' tokens count."""
    engine, prompts = engines(max_running_requests=1, **IDS_ONLY), random_prompts(size, 10)
    client = engine._frontend.client

    async def fill_and_abort() -> int:
        asking = partial(engine.async_generate, None, {"max_new_tokens": 1_000_000})
        calls = [asyncio.create_task(asking(prompt, rid=f"call_{index}")) for index, prompt in enumerate(prompts)]
        with InstantRunner.holding:
            while client.unfinished < size:
                await asyncio.sleep(0.01)
            for index in [None] if how == "at once" else random.sample(range(size), size):
                if how == "hang-ups":
                    calls[index].cancel()
                else:
                    engine._streams.interrupt(None if index is None else f"call_{index}")
            await asyncio.sleep(0)
        await asyncio.wait(calls)
        assert engine.flush_cache()
        return 10 * size

    return lambda: asyncio.run(fill_and_abort())


def full_tree(engines: Engines, size: int) -> Work:
    """The cache holds so many tokens and is full, so each new prompt evicts. Each then comes again, and is found."""
    engine = engines(max_total_tokens=size, max_running_requests=1, **IDS_ONLY)
    old, new = (random_prompts(size // 200, 300) for _ in range(2))
    ask(engine, old, 1)
    return lambda: len(ask(engine, [prompt for prompt in new for _ in range(2)], 1)) * 300


@dataclass(frozen=True)
class Case:
    prepare: Callable[[Engines, int], Work]
    usual: int


STOPS = {"stop": ["abab?", "\n\n", "zebra!"], "stop_regex": r"[a-c]\d"}
CASES = {
    "prompt": Case(long_prompts, 8000),
    "prompt that waits for memory": Case(waiting_prompt, 8000),
    "reply": Case(long_reply, 4000),
    "reply with log-probabilities": Case(partial(long_reply, logprobs=True), 4000),
    "reply with stops": Case(partial(long_reply, **STOPS), 4000),
    "reply, streamed": Case(partial(long_reply, stream="new"), 4000),
    "reply, streamed with log-probabilities": Case(partial(long_reply, stream="new", logprobs=True), 4000),
    "reply, streamed with stops": Case(partial(long_reply, stream="new", **STOPS), 4000),
    "reply, streamed cumulatively": Case(partial(long_reply, stream="all"), 1000),
    "reply, streamed cumulatively with log-probabilities": Case(partial(long_reply, stream="all", logprobs=True), 300),
    "queue": Case(long_queue, 1600),
    "queue with priorities": Case(partial(long_queue, priorities=10), 1600),
    "queue, aborted at once": Case(partial(aborted_queue, how="at once"), 1600),
    "queue, aborted by name": Case(partial(aborted_queue, how="by name"), 1600),
    "queue, hung up on": Case(partial(aborted_queue, how="hang-ups"), 1600),
    "tree": Case(full_tree, 100_000),
}


def microseconds(work: Work) -> float:
    """Of all threads, for each token."""
    gc.collect()
    began, tokens = time.process_time(), work()
    return (time.process_time() - began) / tokens * 1e6


def peak_bytes(work: Work) -> float:
    tracemalloc.start()
    tokens, (_, peak) = work(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / tokens


def measure_growth(words: str) -> None:
    random.seed(0)
    print("| case | usual size | µs a token | at ten times | bytes a token | at ten times |\n|---|---|---|---|---|---|")
    with instant_engines() as engines:
        gc.freeze()  # as the server does
        for name, case in CASES.items():
            if words in name:
                sizes = [partial(case.prepare, engines, size) for size in (case.usual, 10 * case.usual)]
                times = [f"{min(microseconds(prepare()) for _ in range(2)):.1f}" for prepare in sizes]
                peaks = [f"{peak_bytes(prepare()):,.0f}" for prepare in sizes]
                print("|", " | ".join([name, f"{case.usual:,}", *times, *peaks]), "|", flush=True)


def past_the_limits() -> Iterator[tuple[str, Any]]:
    """Bodies for /generate, with a context of 131,072 tokens. Where it can, each goes far past its limit."""

    def asking(prompts: int = 1, **params: Any) -> dict[str, Any]:
        return {"input_ids": [[1]] * prompts, "sampling_params": params}

    yield "a body of 40 MiB", {"text": "a" * (40 << 20)}
    yield "a body nested 500 deep", asking(json_schema=reduce(lambda inner, _: [inner], range(500), []))
    yield "a body of 15,000,000 values", {"input_ids": [1] * 15_000_000}
    yield "30,000,000 characters", {"text": "a b" * 10_000_000}
    yield "4,000,000 ids", {"input_ids": [1] * 4_000_000}
    yield "max_new_tokens", asking(max_new_tokens=10**12)
    yield "n", asking(n=10**9)
    yield "400,000 stops", asking(stop=["a"] * 400_000)
    yield "a stop of 30,000,000 characters", asking(stop="a" * 30_000_000)
    yield "a stop_regex's repeats", asking(stop_regex="((a{999}){999}){999}")
    yield "alternatives", asking() | {"return_logprob": True, "top_logprobs_num": 10**9}
    yield "4,000,000 ids to report on", asking() | {"return_logprob": True, "token_ids_logprob": [1] * 4_000_000}
    yield "a schema of 30,000,000 characters", asking(json_schema={"const": "a" * 30_000_000})
    yield "400,000 prompts", {"text": ["a"] * 400_000}
    yield "samples, as 16,384 prompts with n = 1,024", asking(16_384, n=1024)
    yield "samples, as 16,384 prompts with n = 2", asking(16_384, n=2)
    yield "prompt tokens", asking(n=1024) | {"input_ids": [[1] * 100_000] * 40}
    yield "characters of grammars", asking(16_384, json_schema={"const": "a" * 200_000})
    yield "numbers in input_embeds", {"input_embeds": [[1] * 128] * 30_000, "sampling_params": {"n": 100}}
    yield "log-probabilities", asking(16_384, max_new_tokens=100_000) | {"return_logprob": True}
    yield "entries of logit_bias", asking(16_384, logit_bias=dict.fromkeys(range(1000), 1))
    yield "entries of stop_token_ids", asking(n=1024, stop_token_ids=[1] * 4_000_000)
    yield "a full queue", asking(16, n=1024)


def measure_limits() -> None:
    flags = ["--device=cpu", "--max-total-tokens=131072", "--max-queued-requests=1000"]
    with serving("small-hybrid", flags) as (process, url):
        server, connection = psutil.Process(process.pid), HTTPConnection(url.removeprefix("http://"), timeout=60)
        server.rlimit(psutil.RLIMIT_DATA, (server.memory_info().data + CAP,) * 2)
        for name, body in past_the_limits():
            data, before = json.dumps(body, separators=(",", ":")), sum(server.cpu_times()[:2])
            with closing(connection):
                connection.request("POST", "/generate", data)
                message = json.load(refusal := connection.getresponse())["error"]["message"]
            seconds = sum(server.cpu_times()[:2]) - before
            print(f"{name:<44}{seconds:5.2f} s  {refusal.status} {message[:90]}", flush=True)


if __name__ == "__main__":
    words = " ".join(sys.argv[1:])
    measure_limits() if words == "--limits" else measure_growth(words)
