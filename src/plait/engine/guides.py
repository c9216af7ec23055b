"""Grammars and thinking budgets in the step loop: a mask for each of a step's samples."""

import time
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from plait.engine.guide import Guide, Visit
from plait.engine.matchers import Matchers
from plait.ops.types import Masks
from plait.protocol.messages import Vocabulary
from plait.protocol.request import Request
from plait.protocol.step import Nodes
from plait.scheduler.sequence import Sequence

_SLOW_SECONDS = 0.1  # for one mask, which all requests wait for; a usual one takes a thousandth of that
_FEW_TOKENS, _FEW_MASKS = 48, 4  # below these, waking other threads takes longer than the work


class Guides:
    def __init__(self, device: torch.device, wake: Callable[[], None]) -> None:
        """`wake` is called from another thread when `compiled` has something new."""
        self._device, self._wake = device, wake
        self._matchers: Matchers | None = None
        self._why_not = "the engine has no tokenizer"
        self._guides: dict[int, Guide] = {}
        self._compiling: dict[int, Guide] = {}
        self._failures: dict[int, str] = {}
        self._slow = False

    def learn(self, vocabulary: Vocabulary) -> None:
        try:
            tokenizer = LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.ends or None)
        except ValueError as error:
            self._why_not = f"llguidance cannot read this model's tokenizer ({str(error)[:200]})"
        else:
            self._matchers = Matchers(tokenizer, self._wake)

    def close(self) -> None:
        if self._matchers:
            self._matchers.close()

    def compile(self, request: Request) -> None:
        if self._matchers is None:
            self._failures[request.key] = self._why_not
            return
        lane = self._matchers.enter(request.grammar) if request.grammar else None
        self._guides[request.key] = self._compiling[request.key] = Guide(request, lane, self._matchers.tokenizer)

    def compiled(self) -> list[Request]:
        """The requests that can now be scheduled."""
        return [self._compiling.pop(key).request for key, guide in list(self._compiling.items()) if guide.begin()]

    def compiles(self, key: int) -> bool:
        return key in self._compiling

    def failures(self) -> dict[int, str]:
        """The requests that must not go on, and why."""
        failures, self._failures = self._failures, {}
        return failures

    def end(self, key: int) -> str:
        """Forgets a request. Gives why its grammar made it stop, if that was by a fault."""
        self._compiling.pop(key, None)
        return guide.end() if (guide := self._guides.pop(key, None)) else ""

    def masks(self, sequences: list[Sequence], nodes: Nodes | None) -> Masks | None:
        """For a step's samples, once the step before it has been recorded."""
        counts = nodes.counts if nodes else []
        *firsts, samples = accumulate(counts + [1] * (len(sequences) - len(counts)), initial=0)
        found = self._guides.get
        guided = [(guide, index) for index, own in enumerate(sequences) if (guide := found(own.request.key))]
        if not guided or not self._matchers:
            return None
        guided.sort(key=lambda entry: id(entry[0].lane))  # each thread takes a run of them
        self._catch_up([(guide, sequences[index].tokens) for guide, index in guided])
        walks = [
            guide.walk(firsts[index], *nodes.of(index)) for guide, index in guided if nodes and index < len(counts)
        ]

        # One buffer, for one copy: each sample's row, and then the rows. Row 0 allows everything.
        words, first = -(-self._matchers.tokenizer.vocab_size // 32), -(-samples // 4) * 4
        most = 1 + len(guided) + samples - len(sequences)
        cells = torch.empty(first + most * words, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        bits, rows, used = cells.numpy()[first:].reshape(most, words), [0] * samples, 1
        bits[0] = -1
        visits: list[Visit] = [(guide, firsts[index], guide.thinking) for guide, index in guided]
        while visits:  # every guide moves on by a node, so that all their masks are computed together
            used = self._fill(visits, bits, rows, used)
            visits = [visit for walk in walks if (visit := next(walk, None))]
        if used == 1:
            return None
        cells.numpy()[:samples] = rows
        cells = cells[: first + used * words].to(self._device, non_blocking=True)
        return Masks(cells[first:].view(used, words), cells[:samples])

    def _catch_up(self, guides: list[tuple[Guide, list[int]]]) -> None:
        """The matchers take one token each at a time, together."""
        while guides := [(guide, tokens) for guide, tokens in guides if guide.seen < len(tokens)]:
            taken = []
            for guide, tokens in guides:
                token = tokens[guide.seen]
                guide.seen += 1
                if guide.thinking:
                    guide.thinking = guide.thinking.after(token)
                if guide.matcher:
                    taken.append((guide.matcher, token))
            if len(taken) >= _FEW_TOKENS:
                self._executor.consume_token_par(taken)
            else:
                for matcher, token in taken:
                    matcher.consume_token(token)

    def _fill(self, visits: list[Visit], bits: NDArray[np.int32], rows: list[int], used: int) -> int:
        """Takes further rows of `bits`, and gives how many are in use."""
        matched, amended = [], []
        for guide, sample, thinking in visits:
            if guide.matcher:
                matched.append((guide.matcher, used))
            elif thinking and thinking.forced is not None:
                bits[used] = -1
            else:
                continue
            if not guide.plain:
                amended.append((guide, used, thinking))
            rows[sample] = used
            used += 1
        for matcher in self._match(matched, bits):
            key = next(guide.request.key for guide, _, _ in visits if guide.matcher is matcher)
            self._failures[key] = f"it takes more than {_SLOW_SECONDS} seconds for one token"
        for guide, row, thinking in amended:
            guide.amend(bits[row].view(np.uint8), thinking)
        return used

    def _match(self, matched: list[tuple[LLMatcher, int]], bits: NDArray[np.int32]) -> list[LLMatcher]:
        """After a slow round the next is timed mask by mask. Gives the matchers that then hold the others up."""
        started, slow = time.perf_counter(), []
        if self._slow or len(matched) < _FEW_MASKS:
            for matcher, row in matched:
                began = time.thread_time()
                matcher.unsafe_compute_mask_ptr(bits[row].ctypes.data, bits[row].nbytes)
                slow += [matcher] * (self._slow and time.thread_time() - began > _SLOW_SECONDS)
        else:
            fill_next_token_bitmask_par(self._executor, matched, bits)
        self._slow = not self._slow and time.perf_counter() - started > _SLOW_SECONDS
        return slow

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()
