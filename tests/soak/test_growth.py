"""The cases of benchmarks/growth.py, at a small size, and in lines of plait's that run in place of seconds."""

import random
import sys
import threading
import tracemalloc
from itertools import count
from pathlib import Path

import growth
import pytest

import plait
from plait.engine.calls import chat_call
from plait.protocol.request import Output

SOURCE = str(Path(plait.__file__).parent)
LINES = count()
SIZES = {"prompt": 300, "queue, hung up on": 80, "tree": 1600}


def trace(frame, event, argument):
    if frame.f_code.co_filename.startswith(SOURCE):
        next(LINES)
        return trace
    return None


@pytest.fixture(scope="module")
def engines():
    threading.settrace(trace)
    with growth.instant_engines() as made:
        yield made
    threading.settrace(None)


def lines_for_each_token(work):
    before = next(LINES)
    sys.settrace(trace)
    try:
        tokens = work()
    finally:
        sys.settrace(None)
    return (next(LINES) - before) / tokens


@pytest.mark.parametrize("name", growth.CASES)
def test_ten_times_the_size_takes_no_more_for_each_token(engines, name):
    random.seed(0)
    case, size = growth.CASES[name], SIZES.get(name, 30)
    usual, large = (lines_for_each_token(case.prepare(engines, times * size)) for times in (1, 10))
    assert 0 < large < 1.25 * usual


def test_a_token_does_not_copy_the_text_before_it(engines):
    [reply] = chat_call(engines()._frontend.intake, [{"role": "user", "content": "Hi"}], None, {}, stream=True).replies
    word = Output(0, [growth.LETTERS[0]], [], [], 0, 0, None)
    reply.update(Output(0, word.tokens * 20_000, [], [], 0, 0, None))
    peaks = []
    for _ in range(9):  # a list may have to grow for one of them
        tracemalloc.start()
        reply.update(word)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sorted(peaks)[4] < 4000 and len(reply.text) == len(reply.message.as_chat()["content"]) > 40_000
