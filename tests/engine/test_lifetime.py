"""Callers that share an engine, leave early, or end it."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import plait
from plait.runner.runner import Runner
from plait.scheduler.scheduler import Scheduler
from tests.support.checkpoints import greedy, random_ids

PROMPTS = [random_ids(5 + seed, seed) for seed in range(4)]


@pytest.fixture
def own(tiny):
    with plait.Engine(tiny().folder, max_total_tokens=512, skip_tokenizer_init=True) as engine:
        yield engine


@pytest.fixture
def stalled(monkeypatch):
    """No request gets past its third token, so only an abort can end one. The event is set once one is there."""
    schedule, reached = Scheduler.schedule, threading.Event()

    def plan(self):
        if all(len(run.sequence.tokens) < len(run.sequence.request.prompt) + 3 for run in self.running):
            return schedule(self)
        reached.set()
        return None

    monkeypatch.setattr(Scheduler, "schedule", plan)
    return reached


@pytest.fixture
def batches(monkeypatch):
    """Nothing runs until all of PROMPTS wait. Gives the number of requests in each step."""
    schedule, sizes = Scheduler.schedule, []

    def plan(self):
        step = schedule(self) if sizes or len(self.waiting) == len(PROMPTS) else None
        if step:
            sizes.append(len(step.rows))
        return step

    monkeypatch.setattr(Scheduler, "schedule", plan)
    return sizes


def idle(engine):
    return engine.flush_cache() and engine._frontend.client.load.held_bytes == 0


def test_threads_share_batches(engine, tiny, batches):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        results = list(pool.map(lambda prompt: engine.generate(None, greedy(6), prompt), PROMPTS))
    assert batches == [len(PROMPTS)] * 6
    for prompt, result in zip(PROMPTS, results, strict=True):
        tiny().assert_greedy(prompt, result)


def test_coroutines_share_batches(engine, tiny, batches):
    async def stream(prompt):
        chunks = [chunk async for chunk in await engine.async_generate(None, greedy(6), prompt, stream=True)]
        assert [len(chunk["output_ids"]) for chunk in chunks] == [1, 2, 3, 4, 5, 6]
        return chunks[-1]

    async def main():
        calls = [engine.async_generate(None, greedy(6), prompts) for prompts in (PROMPTS[0], PROMPTS[2:])]
        return await asyncio.gather(calls[0], stream(PROMPTS[1]), calls[1])

    first, second, rest = asyncio.run(main())
    assert batches == [len(PROMPTS)] * 6
    for prompt, result in zip(PROMPTS, [first, second, *rest], strict=True):
        tiny().assert_greedy(prompt, result)
    with pytest.raises(plait.RequestError, match="has no tokens"):  # and a second event loop works too
        asyncio.run(engine.async_generate(input_ids=[]))


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_an_abandoned_stream_aborts_all_its_samples(engine, stalled, leave):
    stream = engine.generate("Hello", greedy(99, n=3), stream=True)
    next(stream)
    assert not engine.flush_cache() and engine.flush_cache().success is False
    if leave == "close":
        stream.close()
    else:
        del stream
    assert idle(engine)


def test_a_stop_string_ends_the_request_in_the_engine_too(engine, tiny, stalled):
    [letter] = tiny().tokenizer.encode("A", add_special_tokens=False)
    assert engine.generate("Hello", greedy(99, logit_bias={letter: 100}, stop="AA"))["output_ids"] == [letter] * 2
    assert idle(engine)


def test_a_cancelled_coroutine_and_a_closed_asynchronous_stream_abort_their_requests(engine, stalled):
    async def main():
        task = asyncio.create_task(engine.async_generate("Hello", greedy(99)))
        await asyncio.to_thread(stalled.wait)
        assert not idle(engine)
        task.cancel()
        await asyncio.wait([task])
        assert idle(engine)
        stream = await engine.async_generate("Hello", greedy(99), stream=True)
        await anext(stream)
        assert not idle(engine)
        await stream.aclose()
        assert idle(engine)

    asyncio.run(main())


def test_shutdown_ends_waiting_calls_and_refuses_new_ones(own, stalled):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(own.generate, None, greedy(99), [5])
        stalled.wait()
        own.shutdown()
        own.shutdown()
    for call in (
        waiting.result,
        own.flush_cache,
        lambda: own.generate(input_ids=[5]),
        lambda: next(own.generate(input_ids=[5], stream=True)),
        lambda: asyncio.run(own.async_generate(input_ids=[5])),
    ):
        with pytest.raises(plait.EngineError, match="has been shut down"):
            call()


@pytest.mark.parametrize("end", ["shutdown", "drop"])
def test_an_ended_engine_frees_its_model_though_the_collector_is_off(tiny, monkeypatch, request, end):
    models, forward = weakref.WeakSet(), Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda self, plan: models.add(self.model) or forward(self, plan))
    gc.disable()
    request.addfinalizer(gc.enable)
    engine = plait.Engine(tiny().folder, max_total_tokens=512, skip_tokenizer_init=True)
    engine.generate(None, greedy(2), [5])
    assert len(models) == 1
    if end == "shutdown":
        engine.shutdown()
    else:
        del engine
    assert len(models) == 0


def test_a_stream_keeps_its_engine_alive(tiny):
    options = {"max_total_tokens": 512, "skip_tokenizer_init": True}
    assert len(list(plait.Engine(tiny().folder, **options).generate(None, greedy(3), [5], stream=True))) == 3


def test_a_fault_in_a_step_reaches_this_call_and_later_ones(own, monkeypatch):
    monkeypatch.setattr(Runner, "forward", lambda self, plan: 1 / 0)
    for _ in range(2):
        with pytest.raises(plait.EngineError, match="failed with ZeroDivisionError"):
            own.generate(input_ids=[5])


def test_a_forked_process_is_refused_instead_of_waiting_for_ever(own, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(plait.EngineError, match="after forking"):
        patch.setattr(os, "getpid", lambda: -1)
        own.generate(input_ids=[5])


def test_a_script_needs_no_main_guard_no_shutdown_and_no_http_stack(tiny, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, plait\n"
        "assert 'torch' not in sys.modules\n"
        f"engine = plait.Engine(model_path={str(tiny().folder)!r}, max_total_tokens=1024)\n"
        f"stream = engine.generate('Hello', {greedy(1000)}, stream=True)\n"
        "print(len(next(stream)['output_ids']), sorted({'starlette', 'uvicorn', 'zmq'} & sys.modules.keys()))\n"
    )
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "1 []\n", "")


def test_a_mistake_about_text_is_refused_before_any_weight_is_fetched(tiny, monkeypatch):
    fetched = []
    monkeypatch.setattr("plait.checkpoint.loader.list_tensors", lambda *arguments: fetched.append(arguments))
    with pytest.raises(plait.ConfigError, match="typo"):
        plait.Engine(tiny().folder, tool_call_parser="typo")
    assert fetched == []
