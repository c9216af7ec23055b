"""Grammars and thinking budgets in the step loop: compiled aside, and turned into a mask for each sample."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from plait.ops.types import Masks
from plait.protocol.messages import Vocabulary
from plait.protocol.request import Request
from plait.protocol.step import Nodes
from plait.scheduler.sequence import Sequence
from plait.state.transfer import upload
from plait.text.thinking import Thinking

_COMPILERS = 4
_REMEMBERED = 64
_SLOW_SECONDS = 0.1  # for one mask, which all requests wait for; a usual one takes a thousandth of that

_Visit = tuple["_Guide", int, Thinking | None]  # a guide that stands at this sample, and its thought there


class _Guide:
    def __init__(self, request: Request, matcher: LLMatcher | None, tokenizer: LLTokenizer) -> None:
        self.key, self.matcher = request.key, matcher
        self.thinking = Thinking(budget, tokenizer.decode_bytes, budget.inside) if (budget := request.budget) else None
        self.text_stops = [token for token in request.stop_ids if not tokenizer.is_special_token(token)]
        self._seen = len(request.prompt)

    def take(self, tokens: list[int]) -> list[int]:
        """Follows the thought through those that are new, and gives them, for the matcher to consume."""
        new, self._seen = tokens[self._seen :], len(tokens)
        for token in new if self.thinking else ():
            self.thinking = self.thinking and self.thinking.after(token)
        return new

    def amend(self, mask: NDArray[np.uint8], forced: int | None) -> None:
        """Narrows the grammar's mask, but never to nothing: a character may have to be finished before a closer."""
        if forced is not None and mask[forced // 8] >> forced % 8 & 1:
            mask[:], mask[forced // 8] = 0, 1 << forced % 8
        elif self.matcher and not self.matcher.is_accepting():  # llguidance takes these for text
            without = mask.copy()
            for token in self.text_stops:
                without[token // 8] &= 255 ^ 1 << token % 8
            mask[:] = without if without.any() else mask

    def walk(self, first: int, tokens: list[int], parents: list[int]) -> Iterator[_Visit]:
        """Stands at each draft that could be accepted. One that the grammar bars will never be sampled."""
        matcher = self.matcher

        def below(parent: int, thinking: Thinking | None) -> Iterator[_Visit]:
            for node in range(parent + 1, len(tokens)):
                if parents[node] != parent or (matcher and matcher.is_stopped()):
                    continue
                if matcher is None or matcher.try_consume_tokens([tokens[node]]):
                    after = thinking and thinking.after(tokens[node])
                    yield self, first + node, after
                    yield from below(node, after)
                    if matcher:
                        matcher.rollback(1)

        return below(0, self.thinking)


class Guides:
    def __init__(self, device: torch.device, wake: Callable[[], None]) -> None:
        """`wake` is called from another thread when `compiled` has something new."""
        self._device, self._wake = device, wake
        self._tokenizer: LLTokenizer | str = "the engine has no tokenizer"
        self._pool = ThreadPoolExecutor(_COMPILERS, "plait-grammar")
        self._matchers = lru_cache(_REMEMBERED)(self._begin)
        self._compiling: dict[int, tuple[Request, Future[LLMatcher] | None]] = {}
        self._guides: dict[int, _Guide] = {}
        self._failures: dict[int, str] = {}
        self._slow = False

    def learn(self, vocabulary: Vocabulary) -> None:
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.ends or None)
        except ValueError as error:
            self._tokenizer = f"llguidance cannot read this model's tokenizer ({str(error)[:200]})"

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def compile(self, request: Request) -> None:
        usable = request.grammar and isinstance(self._tokenizer, LLTokenizer)
        self._compiling[request.key] = request, self._matchers(request.grammar) if usable else None

    def compiled(self) -> Iterator[Request]:
        """The requests that can now be scheduled."""
        for key, (request, future) in list(self._compiling.items()):
            if isinstance(self._tokenizer, str):
                self._failures[key] = self._tokenizer
            elif future is None or future.done():
                del self._compiling[key]
                matcher = future.result().deep_copy() if future else None
                self._guides[key] = _Guide(request, matcher, self._tokenizer)
                yield request

    def failures(self) -> list[tuple[int, str]]:
        """The requests that cannot go on, and why."""
        failures, self._failures = self._failures, {}
        return list(failures.items())

    def forget(self, keys: list[int]) -> list[int]:
        """Gives those that the scheduler never got."""
        for key in keys:
            self._guides.pop(key, None)
        return [key for key in keys if self._compiling.pop(key, None) is not None]

    def masks(self, sequences: list[Sequence], nodes: Nodes | None) -> Masks | None:
        """For a step's samples, once the step before it has been recorded."""
        guides = [self._guides.get(sequence.request.key) for sequence in sequences]
        self._catch_up([(guide, own.tokens) for guide, own in zip(guides, sequences, strict=True) if guide])
        visits: list[_Visit] = []
        walks, samples, most = [], 0, 1
        for index, guide in enumerate(guides):
            count = nodes.counts[index] if nodes and index < len(nodes.counts) else 1
            if guide:
                visits.append((guide, samples, guide.thinking))
                most += count
                if nodes and count > 1:
                    tokens = nodes.tokens[index][: min(count, 1 + nodes.offered[index])]
                    walks.append(guide.walk(samples, tokens, nodes.parents[index]))
            samples += count
        if not visits or isinstance(self._tokenizer, str):
            return None
        words = -(-self._tokenizer.vocab_size // 32)
        allowed = torch.empty((most, words), dtype=torch.int32, pin_memory=self._device.type == "cuda")
        bits, rows, used = allowed.numpy(), np.zeros(samples, np.int32), 1
        bits[0] = -1
        while visits:  # every guide moves on by a node, so that all their masks are computed together
            used = self._fill(visits, bits, rows, used)
            visits = [visit for walk in walks if (visit := next(walk, None))]
        for guide in guides:
            if guide and guide.matcher and guide.matcher.is_error():
                self._failures.setdefault(guide.key, guide.matcher.get_error())
        if used == 1:
            return None
        return Masks(allowed[:used].to(self._device, non_blocking=True), upload(rows, self._device))

    def _catch_up(self, guides: list[tuple[_Guide, list[int]]]) -> None:
        """The matchers take one token each at a time, together."""
        lagging = [(guide.matcher, new) for guide, tokens in guides if (new := guide.take(tokens)) and guide.matcher]
        for index in range(max((len(new) for _, new in lagging), default=0)):
            self._executor.consume_token_par([(matcher, new[index]) for matcher, new in lagging if index < len(new)])

    def _fill(self, visits: list[_Visit], bits: NDArray[np.int32], rows: NDArray[np.int32], used: int) -> int:
        """Takes further rows of `bits`, and gives how many are in use."""
        matched, amended = [], []
        for guide, sample, thinking in visits:
            forced = thinking.forced if thinking else None
            if guide.matcher:
                matched.append((guide, guide.matcher, used))
            elif forced is None:
                continue
            else:
                bits[used] = -1
            if forced is not None or guide.text_stops:
                amended.append((guide, bits[used].view(np.uint8), forced))
            rows[sample], used = used, used + 1
        if matched:
            self._match(matched, bits)
        for guide, mask, forced in amended:
            guide.amend(mask, forced)
        return used

    def _match(self, matched: list[tuple[_Guide, LLMatcher, int]], bits: NDArray[np.int32]) -> None:
        """After a slow round, the next is timed mask by mask, to find a grammar that holds the others up."""
        started = time.perf_counter()
        if self._slow or len(matched) == 1:
            for guide, matcher, row in matched:
                began = time.thread_time()
                matcher.unsafe_compute_mask_ptr(bits[row].ctypes.data, bits[row].nbytes)
                if self._slow and time.thread_time() - began > _SLOW_SECONDS:
                    self._failures[guide.key] = f"it takes more than {_SLOW_SECONDS} seconds for one token"
        else:
            fill_next_token_bitmask_par(self._executor, [(matcher, row) for _, matcher, row in matched], bits)
        self._slow = not self._slow and time.perf_counter() - started > _SLOW_SECONDS

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _begin(self, grammar: str) -> Future[LLMatcher]:
        assert isinstance(self._tokenizer, LLTokenizer)
        future = self._pool.submit(LLMatcher, self._tokenizer, grammar, log_level=0)  # which frees the GIL
        future.add_done_callback(lambda _: self._wake())
        return future
