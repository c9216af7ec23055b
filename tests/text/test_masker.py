"""A mask worker's own decisions, in this process."""

import threading

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from plait.protocol.masking import Opening, Order
from plait.text import guide, masker
from tests.support.checkpoints import EOS, byte_tokenizer

TOKENIZER = byte_tokenizer()
A, B = TOKENIZER.encode("ab", add_special_tokens=False)


@pytest.fixture
def worker():
    numbers, masks = np.zeros(4, np.int32), np.zeros((5, 10), np.int32)
    return masker.Masker(LLTokenizer(TOKENIZER.backend_tokenizer.to_str(), 300, EOS), guide.Sheet(numbers, masks))


def opened(worker, key, pattern):
    order = Order([Opening(key, f"start: /{pattern}/", None, frozenset([EOS]))])
    while key not in worker.obey(order).compiled:
        order = Order()


def allowed(worker, sample):
    bits = np.unpackbits(worker._sheet.bytes[worker._sheet.numbers[sample]], bitorder="little")
    return bits.nonzero()[0].tolist()


def test_other_requests_get_masks_while_a_grammar_compiles(worker, monkeypatch):
    go_on = threading.Event()
    opened(worker, 1, "ab")
    monkeypatch.setattr(masker, "LLMatcher", lambda *given, **more: go_on.wait() and LLMatcher(*given, **more))
    assert not worker.obey(Order([Opening(2, 'start: "b"', None, frozenset())], keys=[7, 1])).compiled
    assert worker._sheet.numbers[0] == 0 and allowed(worker, 1) == [A]
    assert not worker.obey(Order(seen=[([7, 1], [[B], [A]])], keys=[1])).compiled and allowed(worker, 0) == [B]
    go_on.set()
    while not worker.obey(Order()).compiled:
        pass


def test_a_grammar_with_slow_masks_fails(worker, monkeypatch):
    opened(worker, 1, "a+")
    monkeypatch.setattr(masker, "SLOW_STEP", -1)
    monkeypatch.setattr(masker, "SLOW_MASK", -1)
    *before, last = [worker.obey(Order(seen=[([1], [[A]])], keys=[1])).failures for _ in range(4)]
    assert not any(before) and "for one token" in last[1]


def test_a_lexer_that_runs_out_in_mid_reply_fails_its_request_and_no_later_one(worker, monkeypatch):
    def failures(key):
        opened(worker, key, "[ab]{100}")
        return [worker.obey(Order(seen=[([key], [[A]])], keys=[key])).failures for _ in range(99)]

    limits = LLParserLimits(max_lexer_states=30)
    monkeypatch.setattr(masker, "LLMatcher", lambda *given, **more: LLMatcher(*given, **more, limits=limits))
    first, *_, last = failures(1)
    monkeypatch.undo()
    assert not first and "states" in last[1] and not any(failures(2))


def test_what_was_sampled_past_the_end_is_no_fault(worker):
    opened(worker, 1, "a")
    assert not worker.obey(Order(seen=[([1], [[A, EOS, B]])], keys=[1])).failures
