"""The work for a token or a message is the same at ten times the length. It is counted, and never timed."""

import gc
import sys
import tracemalloc
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from plait.protocol.errors import RequestError
from plait.protocol.params import SamplingParams
from plait.text import sandbox
from plait.text.chat import ChatOptions
from plait.text.detokenizer import Detokenizer
from plait.text.grammar import answer_rule
from plait.text.history import MAX_MESSAGES
from plait.text.stops import StopFinder, compile_stop
from plait.text.template import Template
from tests.support.dialects import SAMPLES, TOOLS
from tests.text.chats import HELLO, accepts, chat_of, frame_of, tokenizer_of
from tests.text.test_chat import LOOP


def lines_run(action):
    lines = count()

    def trace(*_):
        next(lines)
        return trace

    gc.disable()  # a collection would run the finalizers of other tests' garbage
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
        gc.enable()
    return next(lines)


def peak_bytes(action):
    """A copy of all that came before runs no line, but shows here."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_flat(push, piece):
    def cost_after(pieces):
        for _ in range(pieces):
            push(piece)
        return [min(cost(lambda: push(piece)) for _ in range(3)) for cost in (lines_run, peak_bytes)]

    (lines, size), (later_lines, later_size) = cost_after(300), cost_after(3000)
    assert later_lines <= lines and later_size < size + 1000


@pytest.mark.parametrize("text", ["a word ", "中"])
def test_the_detokenizer(byte_level, text):
    assert_flat(Detokenizer(byte_level, [], True).push, byte_level.encode(text)[1:])


@pytest.mark.parametrize(("strings", "patterns"), [(["word\n", "w" * 1024], []), ([], [r"\bword\d+", "^x"])])
def test_stops(strings, patterns):
    assert_flat(StopFinder(strings, list(map(compile_stop, patterns)), False).push, "word ")


@pytest.mark.parametrize("family", SAMPLES)
def test_thoughts_text_and_arguments(family):
    output = SAMPLES[family].output
    for place in ("Rain?", "look", "rich"):
        reader = frame_of(family).reader()
        reader.push(output.partition(place)[0] if place in output else "")
        assert_flat(reader.push, "a <b> ")


@pytest.mark.parametrize(
    ("opening", "piece"),
    [
        ("", "\n"),
        ("", " "),
        ("", "<tool_call>"),
        ("", '<tool_call>{"arguments": {}}'),
        ("<think>", "</thin"),
        ("<think>", '<tool_call>{"name": "f", "arguments": {}}'),
        ('<tool_call>{"name": "', "a"),
        ('<tool_call>{"arguments": {"a": "', "word "),
        ('<tool_call>{"name": "f", "arguments": {"a": ', "["),
        ('<tool_call>{"name": "f", "arguments": {', '"a": 1, '),
    ],
)
def test_a_model_that_repeats_itself(opening, piece):
    reader = frame_of("hermes").reader()
    reader.push(opening)
    assert_flat(reader.push, piece)


@pytest.mark.parametrize("family", ["hermes", "plain"])
def test_messages(family):
    chat, options = chat_of(family), ChatOptions(tools=TOOLS)
    short, long = (partial(chat.prompt, LOOP * turns, options) for turns in (5, 50))
    short()
    assert lines_run(long) < 10 * lines_run(short) and peak_bytes(long) < 11 * peak_bytes(short)


def test_blank_lines_never_reach_llguidances_search_for_a_start():
    rule = answer_rule(SamplingParams(ebnf="\n" * 10_000 + 'start: "a"'), {})
    assert rule.count("\n") < 10 and accepts(tokenizer_of("plain"), f"start: {rule}", "a")


def test_too_many_messages_are_refused_before_any_is_read():
    with pytest.raises(RequestError, match="may have 32,768 messages"):
        chat_of("plain").prompt([None] * (MAX_MESSAGES + 1), ChatOptions())


@pytest.mark.parametrize("form", ["LOOPS", "{% macro inner() %}LOOPS{% endmacro %}{{ inner() }}"])
def test_a_template_that_takes_too_long_is_given_up_at_once(monkeypatch, form):
    loops, ticks = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}.", count(step=0.01)
    template = Template(tokenizer_of("plain"), form.replace("LOOPS", loops))
    monkeypatch.setattr(sandbox, "time", SimpleNamespace(monotonic=ticks.__next__, thread_time=ticks.__next__))
    assert template.render(HELLO * 10) == "."
    with pytest.raises(RequestError, match="more than 10 seconds"):
        template.render(HELLO * 1000, [{"function": {"name": "f"}}])
    assert next(ticks) < 12
