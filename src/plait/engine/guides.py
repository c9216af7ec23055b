"""Grammars and thinking budgets in the step loop. Worker processes make the masks, in memory that all share."""

import os
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing import Pipe
from typing import IO

import msgspec
import torch

from plait.ops.types import Masks
from plait.protocol.errors import ConfigError, cause_of
from plait.protocol.limits import Limits
from plait.protocol.masking import Opening, Order, Report, mask_views
from plait.protocol.messages import Vocabulary
from plait.protocol.request import Output, Request, aborted
from plait.protocol.step import Nodes
from plait.runner.children import start_module
from plait.state.transfer import shared
from plait.text.masker import readable

_MOST_WORKERS = 6
_SPIN_MS = 10  # longer than most steps on a GPU
_ANSWER_SECONDS = 30
_REPORTS = msgspec.msgpack.Decoder(Report)


class _Board:
    """One buffer is enough on each side, since a step's masks wait for the tokens of the step before."""

    def __init__(self, vocabulary: Vocabulary, samples: int, device: torch.device) -> None:
        self.samples, self._words = -(-samples // 4) * 4, vocabulary.words
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # to copy while the model runs
        size = 4 * (self.samples + (1 + self.samples) * self._words)
        with ExitStack() as files:
            self.vocabulary_file, self.file = (files.enter_context(_memory_file()) for _ in range(2))
            self.vocabulary_file.write(msgspec.msgpack.encode(vocabulary))
            self.vocabulary_file.flush()
            self._host = shared(self.file, size, pin=self._stream is not None).view(torch.int32)
            self._cells = self._host.to(device)
            self.close = files.pop_all().close
        self.numbers, masks = mask_views(self._host.numpy(), self.samples, self._words)
        masks[0] = -1
        self._masks = Masks(self._cells[self.samples :].view(-1, self._words), self._cells[: self.samples])

    def publish(self) -> Masks | None:
        """What the workers have written, on the device."""
        if not (last := int(self.numbers.max())):
            return None
        if self._stream:
            used, running = self.samples + (1 + last) * self._words, torch.cuda.current_stream()
            with torch.cuda.stream(self._stream):
                self._cells[:used].copy_(self._host[:used], non_blocking=True)
            running.wait_stream(self._stream)
        return self._masks


class _Worker:
    def __init__(self, board: _Board, spin_ms: int) -> None:
        self.keys: set[int] = set()
        self.opened: list[Opening] = []  # since its last order, as are those closed
        self.closed: list[int] = []
        self.refusal, self.broken = "", False
        self._started, self._spin = False, spin_ms / 1000
        self._connection, theirs = Pipe()
        files = [theirs.fileno(), board.vocabulary_file.fileno(), board.file.fileno()]
        arguments, variables = [*files, board.samples, spin_ms], {"OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = start_module("plait.text.masker", arguments, variables, pass_fds=files)

    @property
    def ready(self) -> bool:
        if not self._started and readable(self._connection, 0, 0):
            self._started = True
            self.refusal = self._receive().decode()
        return self._started and not (self.refusal or self.broken)

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, order: Order) -> None:
        order = msgspec.structs.replace(order, opened=self.opened, closed=self.closed)
        self.opened, self.closed = [], []
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(order))
        except OSError:
            self._process.kill()  # `report` then finds that it has ended

    def report(self) -> Report:
        return _REPORTS.decode(data) if (data := self._receive()) else Report()

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _receive(self) -> bytes:
        try:
            if readable(self._connection, self._spin, _ANSWER_SECONDS):
                return self._connection.recv_bytes()
        except (EOFError, OSError):
            pass
        self.broken = True
        return b""


class Guides:
    def __init__(self, device: torch.device, limits: Limits) -> None:
        self.vocabulary: Vocabulary | None = None  # known before the first request
        self.compiling: dict[int, Request] = {}
        self._device, self._samples = device, limits.decode_tokens + limits.rows
        cores = len(os.sched_getaffinity(0)) if device.type == "cuda" else 0  # a CPU's are for the model
        self._count = max(min(_MOST_WORKERS, (cores - 2) // 2), 1)
        self._board: _Board | None = None
        self._workers: list[_Worker] = []
        self._asked: list[_Worker] = []
        self._owners: dict[int, _Worker] = {}
        self._compiled: list[int] = []
        self._failures: dict[int, Output] = {}
        self._keys: list[int] = []  # of the unseen step's samples, if it is guided
        self._seen: list[tuple[list[int], list[list[int]]]] = []

    @property
    def followed(self) -> int:
        return len(self._owners)

    def open(self, request: Request) -> None:
        """The workers start with the first request, which alone waits for them."""
        assert self.vocabulary
        self.compiling[request.key] = request
        self._bury([worker for worker in self._workers if not worker.keys and worker.ended])
        try:
            self._board = self._board or _Board(self.vocabulary, self._samples, self._device)
            while len(self._workers) < self._count:
                self._workers.append(_Worker(self._board, _SPIN_MS * (self._count > 1)))
        except (OSError, ConfigError, torch.OutOfMemoryError) as error:
            fault = f"there is no room for them or for their process ({cause_of(error)})"
            self._failures[request.key] = aborted(request.key, fault=fault)
            return
        worker = self._owners[request.key] = min(self._workers, key=lambda worker: len(worker.keys))
        worker.keys.add(request.key)
        worker.opened.append(Opening(request.key, request.grammar, request.budget, request.stop_ids))

    def end(self, key: int) -> None:
        self.compiling.pop(key, None)
        if worker := self._owners.pop(key, None):
            worker.keys.remove(key)
            worker.closed.append(key)

    def compiled(self) -> list[Request]:
        """The requests that can now be scheduled."""
        if self.compiling and not self._keys:  # else they are asked with the next masks anyway
            self._ask([], None)
            self._hear()
        keys, self._compiled = self._compiled, []
        return [self.compiling.pop(key) for key in keys if key in self.compiling]

    def saw(self, tokens: list[list[int]]) -> None:
        """Of the step that has just returned."""
        if self._keys:
            self._seen.append((self._keys, tokens))
            self._keys = []

    def begin(self, keys: list[int], nodes: Nodes | None) -> None:
        """The masks of a step that samples these requests, once the step before it has returned."""
        assert self._board
        self._board.numbers[:], self._keys = 0, keys
        self._ask(keys, nodes)

    def masks(self) -> Masks | None:
        assert self._board
        self._hear()
        return self._board.publish()

    def failures(self) -> dict[int, Output]:
        """The last outputs of the requests that must not go on."""
        failures, self._failures = self._failures, {}
        return failures

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        if self._board:
            self._board.close()

    def _ask(self, keys: list[int], nodes: Nodes | None) -> None:
        order, self._seen = Order(seen=self._seen, keys=keys, nodes=nodes), []
        self._asked = [worker for worker in self._workers if worker.keys and worker.ready]
        for worker in self._asked:
            worker.send(order)

    def _hear(self) -> None:
        for worker in self._asked:
            report = worker.report()
            self._compiled += report.compiled
            self._failures |= {key: aborted(key, error) for key, error in report.failures.items()}
        self._bury([worker for worker in self._workers if worker.refusal or worker.broken])

    def _bury(self, workers: list[_Worker]) -> None:
        for worker in workers:
            fault = "" if worker.refusal else "their process has ended or is stuck"
            self._failures |= {key: aborted(key, worker.refusal, fault) for key in worker.keys}
            self._workers.remove(worker)
            worker.close()


def _memory_file() -> IO[bytes]:
    """CUDA pins no file on a disk."""
    return open(os.memfd_create("plait"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile()
