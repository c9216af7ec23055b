"""Grammars and thinking budgets in the step loop: which worker follows a request, and when it is asked for masks."""

import os

import torch

from plait.engine.mask_workers import Board, Worker
from plait.ops.types import Masks
from plait.protocol.errors import ConfigError, cause_of
from plait.protocol.limits import Limits
from plait.protocol.masking import Opening, Order
from plait.protocol.messages import Vocabulary
from plait.protocol.request import Output, Request, aborted
from plait.protocol.step import Nodes

_MOST_WORKERS = 6
_SPIN_MS = 10  # longer than most steps on a GPU


class Guides:
    def __init__(self, device: torch.device, limits: Limits) -> None:
        self.vocabulary: Vocabulary | None = None  # known before the first request
        self.compiling: dict[int, Request] = {}
        self._device, self._samples = device, limits.decode_tokens + limits.rows
        cores = len(os.sched_getaffinity(0)) if device.type == "cuda" else 0  # a CPU's are for the model
        self._count = max(min(_MOST_WORKERS, (cores - 2) // 2), 1)
        self._board: Board | None = None
        self._workers: list[Worker] = []
        self._asked: list[Worker] = []
        self._owners: dict[int, Worker] = {}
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
            self._board = self._board or Board(self.vocabulary, self._samples, self._device)
            while len(self._workers) < self._count:
                self._workers.append(Worker(self._board, _SPIN_MS * (self._count > 1)))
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

    def _bury(self, workers: list[Worker]) -> None:
        for worker in workers:
            fault = "" if worker.refusal else "their process has ended or is stuck"
            self._failures |= {key: aborted(key, worker.refusal, fault) for key in worker.keys}
            self._workers.remove(worker)
            worker.close()
