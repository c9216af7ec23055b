"""A mask worker: a process that compiles grammars, follows its share of the requests and writes their masks."""

import mmap
import os
import select
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from multiprocessing.connection import Connection

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from plait.protocol.masking import Opening, Order, Report, mask_views
from plait.protocol.messages import Vocabulary
from plait.text.guide import Guide, Shapes, Sheet

# All requests wait for every mask. A usual one takes 0.02 ms, and a hard one, or a grammar's first few, some ms.
SLOW_STEP, SLOW_MASK, _STRIKES = 0.1, 0.025, 3
_COMPILERS = 4
_REMEMBERED = 64
_USES = 1024  # until all are compiled anew: a matcher's copies share a lexer, which only grows, and fails for all


class Masker:
    def __init__(self, tokenizer: LLTokenizer, sheet: Sheet) -> None:
        self._tokenizer, self._sheet, self._was_slow = tokenizer, sheet, False
        self._pool, self._shapes = ThreadPoolExecutor(_COMPILERS), Shapes(tokenizer)
        self._matcher_for = lru_cache(_REMEMBERED)(lambda grammar: self._pool.submit(self._compile, grammar))
        self._compiling: dict[int, tuple[Opening, Future[list[LLMatcher]] | None]] = {}
        self._guides: dict[int, Guide] = {}

    def obey(self, order: Order) -> Report:
        for keys, tokens in order.seen:
            for key, own in zip(keys, tokens, strict=True):
                if guide := self._guides.get(key):
                    guide.take(own)
        for opening in order.opened:
            self._compiling[opening.key] = opening, self._matcher_for(opening.grammar) if opening.grammar else None
        for key in order.closed:
            self._compiling.pop(key, None)
            self._guides.pop(key, None)
        report = Report(self._compiled(), self._fill(order))
        if report.failures or self._matcher_for.cache_info().hits > _USES:
            self._matcher_for.cache_clear()
        return report

    def _compile(self, grammar: str) -> list[LLMatcher]:
        tokenizers = [self._tokenizer, self._shapes.tokenizer] if Shapes.suit(grammar) else [self._tokenizer]
        return [LLMatcher(tokenizer, grammar, log_level=0) for tokenizer in tokenizers]  # which frees the GIL

    def _compiled(self) -> list[int]:
        keys = [key for key, (_, future) in self._compiling.items() if future is None or future.done()]
        for key in keys:
            opening, future = self._compiling.pop(key)
            self._guides[key] = Guide(opening, future.result() if future else [], self._tokenizer, self._shapes)
        return keys

    def _fill(self, order: Order) -> dict[int, str]:
        """After a slow step the next is timed request by request, to find a grammar that holds the others up."""
        nodes, failures, timed, started = order.nodes, {}, self._was_slow, time.perf_counter()
        counts = nodes.counts if nodes else []
        firsts = list(accumulate(counts + [1] * (len(order.keys) - len(counts)), initial=0))
        for index in [index for index, key in enumerate(order.keys) if key in self._guides]:
            guide, began = self._guides[key := order.keys[index]], time.thread_time() if timed else 0
            guide.fill(self._sheet, firsts[index], nodes.of(index) if nodes and index < len(counts) else None)
            if timed:
                guide.strikes += time.thread_time() - began > SLOW_MASK * (firsts[index + 1] - firsts[index])
            if error := guide.error:
                failures[key] = error
            elif guide.strikes >= _STRIKES:
                failures[key] = f"it keeps taking more than {1000 * SLOW_MASK:g} ms for one token"
        self._was_slow = time.perf_counter() - started > SLOW_STEP
        return failures


def readable(connection: Connection, spin: float, seconds: float | None) -> bool:
    """Waking from sleep can take longer than a step's masks, so it first looks without pause for `spin` seconds."""
    waiting, deadline = select.poll(), time.perf_counter() + spin
    waiting.register(connection, select.POLLIN)
    while time.perf_counter() < deadline:
        if waiting.poll(0):
            return True
    return bool(waiting.poll(None if seconds is None else 1000 * seconds))


def main(socket: int, vocabulary_file: int, shared_file: int, samples: int, spin_ms: int) -> None:
    """Its first message is empty, or says why it cannot work. It exits when the socket closes."""
    connection, vocabulary = Connection(socket), msgspec.msgpack.decode(mmap.mmap(vocabulary_file, 0), type=Vocabulary)
    try:
        tokenizer = LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.ends or None)
    except ValueError as error:
        connection.send_bytes(f"llguidance cannot read this model's tokenizer ({str(error)[:200]})".encode())
        return
    cells = np.frombuffer(mmap.mmap(shared_file, 0), np.int32)
    masker, orders = (
        Masker(tokenizer, Sheet(*mask_views(cells, samples, vocabulary.words))),
        msgspec.msgpack.Decoder(Order),
    )
    del vocabulary
    connection.send_bytes(b"")
    while readable(connection, spin_ms / 1000, None):
        connection.send_bytes(msgspec.msgpack.encode(masker.obey(orders.decode(connection.recv_bytes()))))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(*map(int, sys.argv[1:]))
    os._exit(0)  # without waiting for a grammar that is still compiling
