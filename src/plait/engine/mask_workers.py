"""The engine's end of the processes that make grammars' masks, and the memory that they share with it."""

import os
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing import Pipe
from typing import IO

import msgspec
import torch

from plait.ops.types import Masks
from plait.protocol.masking import Opening, Order, Report, mask_views
from plait.protocol.messages import Vocabulary
from plait.runner.children import start_module
from plait.state.transfer import shared
from plait.text.masker import readable

_ANSWER_SECONDS = 30
_REPORTS = msgspec.msgpack.Decoder(Report)


class Board:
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


class Worker:
    def __init__(self, board: Board, spin_ms: int) -> None:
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


def _memory_file() -> IO[bytes]:
    """CUDA pins no file on a disk."""
    return open(os.memfd_create("plait"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile()
