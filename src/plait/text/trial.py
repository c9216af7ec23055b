"""Tries a grammar in a process of its own before the engine sees it.

A grammar of a few kilobytes can overflow llguidance's stack or keep it busy for minutes, and no thread can be stopped.
"""

import json
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

MAX_SECONDS = 5
_START_SECONDS = 120
_WORKERS = 4
_REMEMBERED = 256
_STACK_BYTES = 2 << 20  # no more than any thread of the engine has

_Worker = subprocess.Popen[bytes]


class Trials:
    def __init__(self, markers: Mapping[str, int], size: int, end: int) -> None:
        self._vocabulary = json.dumps([markers, size, end]).encode()
        self._pool = ThreadPoolExecutor(_WORKERS, "plait-trial")
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False
        self.begin = lru_cache(_REMEMBERED)(self._begin)

    def close(self) -> None:
        self._closed = True
        for worker in self._busy.copy():
            worker.kill()
        self._pool.shutdown()
        while self._idle:
            _end(self._idle.pop())

    def _begin(self, grammar: str) -> Future[str]:
        """Gives why the grammar cannot be used, or an empty text."""
        return self._pool.submit(self._try, grammar)

    def _try(self, grammar: str) -> str:
        if self._closed:
            return ""  # its request is refused when it is submitted
        answer = b""
        try:
            self._busy.add(worker := self._take())
            answer = _ask(worker, json.dumps(grammar).encode(), MAX_SECONDS)
            self._busy.remove(worker)
            (self._idle.append if answer else _end)(worker)
        finally:
            if not answer:
                self.begin.cache_clear()  # the machine may only have been busy
        if answer or self._closed:
            return str(json.loads(answer or '""'))
        return f"it is nested too deeply, or takes more than {MAX_SECONDS} seconds to compile"

    def _take(self) -> _Worker:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _end(worker)
            return worker
        return self._start()

    def _start(self) -> _Worker:
        pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
        _ask(worker, self._vocabulary, _START_SECONDS)
        return worker


def _ask(worker: _Worker, line: bytes, seconds: float) -> bytes:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        worker.stdin.write(line + b"\n")
        worker.stdin.flush()
    answered = select.poll()  # `select.select` fails in a server with many connections
    answered.register(worker.stdout, select.POLLIN)
    return worker.stdout.readline() if answered.poll(1000 * seconds) else b""


def _end(worker: _Worker) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


class _Bytewise:
    """Stands in for the vocabulary, which takes a second to index: the markers under their ids, and single bytes."""

    def __init__(self, markers: Mapping[str, int], size: int, end: int) -> None:
        self.tokens = [b""] * size + [bytes([byte]) for byte in range(256)]
        for text, token in markers.items():
            self.tokens[token] = text.encode()
        self.special_token_ids, self.eos_token_id, self.bos_token_id = list(markers.values()), end, None
        self._first_byte = size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def _work() -> None:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    tokenizer = LLTokenizer(TokenizerWrapper(_Bytewise(*json.loads(input()))))
    print(flush=True)
    for line in sys.stdin:
        signal.alarm(2 * MAX_SECONDS)  # in case the parent is gone
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0)
        matcher.compute_bitmask()
        signal.alarm(0)
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work).start()
