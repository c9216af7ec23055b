"""Admission, the token budget and preemption."""

import time
from bisect import bisect
from collections import deque
from itertools import count, islice
from operator import attrgetter

from plait.cache.manager import CacheManager, Match
from plait.config.memory import PAGE
from plait.protocol.limits import GRAPHED_DECODES, Limits
from plait.protocol.request import FinishReason, Output, Request
from plait.protocol.step import Join, Score, StepPlan, StepResult
from plait.scheduler.depth import AdaptiveDepth
from plait.scheduler.sequence import Queue, Run, Sequence

_LONGEST_LAG = 2 * PAGE  # tokens that an idle stateful drafter may fall behind, to take them in one pass
_LONGEST_BACKLOG = 4  # full steps of prompts; with more, throughput matters more than a steady stream
_WORTH_A_STEP = 512  # tokens that a prompt can take from the cache if it waits for the one before it
_OVERTAKERS = 64  # the most later arrivals that go before a request because more of their prompts is cached
_BOUND = attrgetter("bound")


class Scheduler:
    """Call `schedule` for a plan and `record` with its result. A plan may be made before the last is recorded.

    Loops over all decodes run for every token of every request, so they make calls only at a page's or a request's end.
    """

    def __init__(self, cache: CacheManager, limits: Limits, share_prefixes: bool = True) -> None:
        self.cache = cache
        self.waiting = Queue()
        self.running: list[Run] = []
        self._limits = limits
        self._depths = AdaptiveDepth(limits.drafts.depth) if limits.drafts.adaptive else None
        self._share_prefixes = share_prefixes
        self._sequences: dict[int, Sequence] = {}
        self._arrivals = count()
        self._free_rows = list(range(limits.rows, 0, -1))  # row 0 is for padding
        self._unseen: deque[tuple[StepPlan, list[Run]]] = deque()
        self._decoding: list[Run] = []
        self._chunked: list[Run] = []  # whose newest chunk is not yet confirmed
        self._budget = 0  # tokens that prompts may still bring to the step being planned
        self._ending = False  # whether any of the running has finished
        self._refused: Sequence | None = None  # for lack of memory, which only a release or a chunk can change

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def used_rows(self) -> int:
        return self._limits.rows - len(self._free_rows)

    def add(self, request: Request) -> None:
        sequence = self._sequences[request.key] = Sequence(request, next(self._arrivals), self._limits.drafts.depth > 0)
        sequence.cacheable &= self._share_prefixes
        if self.cache.pool.free_slabs < self.cache.pool.slabs // 2:  # a miss would evict what those behind it can use
            sequence.delay = _OVERTAKERS * (1 - self._match(sequence).length / len(sequence.tokens))
        self.waiting.add(sequence)

    def abort(self, keys: list[int]) -> list[Sequence]:
        """Ends requests, and gives those that had not ended before. No step reports on them again."""
        ended = [sequence for key in keys if (sequence := self._sequences.pop(key, None))]
        for sequence in ended:
            sequence.finish = "abort"
            self.waiting.discard(sequence)
        self._retire()
        return ended

    @property
    def sampled_keys(self) -> list[int]:
        """Of the requests that gain a token in the newest plan."""
        plan, runs = self._unseen[-1]
        return [runs[index].sequence.request.key for index in plan.samples]

    def schedule(self) -> StepPlan | None:
        """The next step; None if nothing can run until the last one has been recorded."""
        self._confirm_chunks()
        if self._unseen and self._solitary:
            return None
        plan, drafting = StepPlan(), self._limits.drafts.depth > 0 and not self._solitary
        while (runs := self._continue_running(plan, drafting)) is None:
            if self._unseen:
                return None  # its result may free memory, and a victim must have no step under way
            if drafting:  # drafts give way before a request does
                drafting = False
                for run in self.running:
                    self.cache.trim(run.lease, run.bound)
            else:
                self._preempt()
        if self._limits.drafts.stateful:
            self._plan_following(plan)
        self._admit(plan, runs)
        if not runs:
            assert self._unseen or not self.busy, "requests are waiting that no step can serve"
            return None
        plan.samples = list(range(decodes := len(self._decoding)))
        self._plan_chunks(plan, runs, decodes)
        for run, tokens in zip(runs, plan.counts, strict=True):
            run.bound += tokens
            if run.lease.changed:
                self.cache.sync(run.lease, run.row, plan)
        for run in self._decoding:
            run.room -= 1
            if run.sequence.guided:
                plan.guided = True
        plan.rows = [run.row for run in runs]
        candidates = runs if plan.depth else runs[:1] + self._chunked
        plan.longest = max(map(_BOUND, candidates)) + 1 + self._limits.drafts.expanded(plan.depth)
        self._unseen.append((plan, runs))
        return plan

    def record(self, result: StepResult, seconds: float) -> list[Output]:
        """Takes the result of the oldest unseen step, and the time that it took."""
        self._confirm_chunks()
        plan, runs = self._unseen.popleft()
        decodes = plan.decodes
        gains = self._record_rounds(plan, runs, result, seconds) if self._limits.drafts.depth else result.tokens
        outputs = self._record_chunks(plan, runs, result)
        for run, tokens in zip(runs[:decodes] + [runs[index] for index in plan.samples[decodes:]], gains, strict=True):
            sequence = run.sequence
            if sequence.finish:
                continue
            sequence.tokens += tokens
            length = len(sequence.tokens)
            run.confirmed = length - 1
            if length > run.lease.boundary:  # as far as the target and the drafter have both come
                self.cache.advance(run.lease, run.confirmed - run.lag)
            if sequence.request.logprobs:
                sequence.logprobs += result.logprobs[run.row][: len(tokens)]
            if tokens[-1] in sequence.stop_ids:
                outputs.append(self._finish(sequence, "stop"))
            elif length == sequence.limit:
                outputs.append(self._finish(sequence, "length"))
            elif length >= sequence.due:
                outputs.append(sequence.report())
        if self._ending:
            self._retire()
        return outputs

    @property
    def _solitary(self) -> bool:
        return bool(self.running) and self.running[0].sequence.solitary

    def _continue_running(self, plan: StepPlan, drafting: bool) -> list[Run] | None:
        """The running sequences that take part, decodes first, with their counts in `plan`; None if memory is short."""
        drafts = self._limits.drafts
        prefilling = [run for run in self.running if run.bound < run.prefill and not run.sequence.finish]
        decoding = self._decoding = [run for run in self._decoding if run.room > 0]
        decoding.sort(key=_BOUND, reverse=True)  # attention ends up to a tenth sooner if the longest start first
        plan.counts, plan.depth = [1] * len(decoding), 0
        if drafting and decoding:
            depth = self._depth(len(decoding), prompts=bool(prefilling or (self.waiting and self._free_rows)))
            most = 1 + drafts.count(depth)
            plan.counts = [max(min(most, run.room, drafts.reach - run.bound), 1) for run in decoding]
            plan.depth = min(depth, max(plan.counts) - 1)
        expanded = drafts.expanded(plan.depth) if drafts.stateful else 0
        needs = [max(tokens, expanded) for tokens in plan.counts] if expanded else plan.counts
        for run, tokens in zip(decoding, needs, strict=True):
            if run.bound + tokens > run.lease.capacity and not self.cache.reserve(run.lease, run.bound + tokens, plan):
                return None
        runs, self._budget = list(decoding), self._prompt_budget(sum(plan.counts), prefilling)
        for run in prefilling:
            if self._budget and not self._add_chunk(plan, runs, run, self._budget):
                return None
        return runs

    def _prompt_budget(self, decodes: int, prefilling: list[Run]) -> int:
        """Streams wait for each step, so it is short beside them. One prompt, however long, makes no backlog."""
        full, short = self._limits.step_tokens, self._limits.short_step_tokens
        admissible = self.waiting and self._free_rows
        if (prefilling or admissible) and any(run.sequence.request.streamed for run in self._decoding):
            waiting = islice(self.waiting, len(self._free_rows))
            lengths = [run.prefill - run.bound for run in prefilling] + [len(sequence.tokens) for sequence in waiting]
            if sum(min(length, full) for length in lengths) <= _LONGEST_BACKLOG * full:
                return min(full - decodes, max(short - decodes, short // 2))
        return full - decodes

    def _depth(self, rows: int, prompts: bool) -> int:
        """Every row gets the same share of the budget, and waiting prompts keep half of what the rows leave."""
        limits, drafts = self._limits, self._limits.drafts
        spare = min(limits.decode_tokens - rows, (limits.step_tokens - rows) // (2 if prompts else 1))
        deepest = bisect(range(1, drafts.depth + 1), spare // rows, key=drafts.count)
        return self._depths.choose(rows, deepest) if self._depths else deepest

    def _plan_following(self, plan: StepPlan) -> None:
        """A stateful drafter catches up before it drafts, and now and then while it does not."""
        lags = [run.unfollowed for run in self._decoding]
        most = min(self._limits.step_tokens, max(2 * len(lags), GRAPHED_DECODES))
        if plan.depth or max(lags, default=0) >= _LONGEST_LAG or sum(lags) + len(lags) > most:
            plan.unfollowed = sum(lags)
        for run, tokens in zip(self._decoding, plan.counts, strict=False):
            run.unfollowed = (0 if plan.unfollowed else run.unfollowed) + min(tokens, 1 + plan.depth)

    def _admit(self, plan: StepPlan, runs: list[Run]) -> None:
        while self._free_rows and self.waiting and self._budget > 0 and not self._solitary:
            if (sequence := self.waiting.first) is self._refused:  # matching a long prompt takes longer than a step
                return
            request, known = sequence.request, len(sequence.tokens)
            budget = self._limits.step_tokens - sum(plan.counts) if request.whole else self._budget
            if (request.whole and known > budget) or (sequence.solitary and self.running):
                return
            if sequence.solitary:
                self.cache.flush()
            match = self._match(sequence)
            if runs and runs[-1].will_share(sequence, match.length + _WORTH_A_STEP):
                return
            if self._start(plan, runs, sequence, match, budget):
                self.waiting.discard(sequence)
            elif self.running:
                self._refused = sequence
            else:
                assert not sequence.solitary, "a request was accepted that does not fit an empty arena"
                self._start_afresh(sequence)

    def _start(self, plan: StepPlan, runs: list[Run], sequence: Sequence, match: Match, budget: int) -> bool:
        """Gives it a row and its first chunk, unless memory is short."""
        known = len(sequence.tokens)
        if self.running and not self.cache.has_room(match, known, budget, len(self.running)):
            return False
        lease = self.cache.open(match, sequence.namespace, sequence.tokens, sequence.request)
        run = Run(sequence, self._free_rows[-1], lease, known, match.length, match.length, sequence.limit - known)
        if not self._add_chunk(plan, runs, run, budget):
            self.cache.close(lease)
            return False
        if not sequence.preemptions:
            sequence.cached_tokens, sequence.waited = match.length, time.monotonic() - sequence.arrived
        self._free_rows.pop()
        self.running.append(run)
        plan.joins.append(Join(run.row, sequence.request, list(sequence.tokens)))
        return True

    def _match(self, sequence: Sequence) -> Match:
        return self.cache.match(sequence.namespace, sequence.tokens, sequence.hit_limit)

    def _add_chunk(self, plan: StepPlan, runs: list[Run], run: Run, budget: int) -> bool:
        end = self.cache.chunk_end(run.lease, run.bound, min(run.prefill, run.bound + budget))
        if reserved := self.cache.reserve(run.lease, end, plan):
            runs.append(run)
            plan.counts.append(end - run.bound)
            self._budget -= end - run.bound
        return reserved

    def _plan_chunks(self, plan: StepPlan, runs: list[Run], decodes: int) -> None:
        self._chunked, offset = runs[decodes:], sum(plan.counts[:decodes])
        for index, run in enumerate(self._chunked, decodes):
            sequence, start, end = run.sequence, run.bound, run.bound + plan.counts[index]
            plan.starts.append(start)
            self.cache.snapshot(run.lease, end, plan)
            if targets := sequence.request.prompt[sequence.unscored + 1 : end + 1]:
                plan.scores.append(Score(run.row, offset + sequence.unscored - start, targets))
                sequence.unscored += len(targets)
            if end == run.prefill and sequence.request.max_tokens:
                plan.samples.append(index)
                self._decoding.append(run)
            elif end == run.prefill and sequence.request.pooled:
                plan.pools.append(index)
            offset += end - start

    def _confirm_chunks(self) -> None:
        """Steps run in order, so later ones can count on a chunk at once. This runs while the device works on it."""
        for run in self._chunked:
            run.confirmed = run.bound
            self.cache.advance(run.lease, run.confirmed)
            self._refused = None
        self._chunked = []

    def _record_rounds(self, plan: StepPlan, runs: list[Run], result: StepResult, seconds: float) -> list[list[int]]:
        """Settles what was planned for drafts, and gives the result's tokens without those past a request's end."""
        gains, planned = list(result.tokens), plan.counts[: plan.decodes]
        if self._depths and planned:
            depth = plan.depth if result.proposed else 0  # if no draft was found, it ran as a plain step
            outcomes = [(min(depth, most - 1), len(tokens) - 1) for most, tokens in zip(planned, gains, strict=False)]
            self._depths.record(depth, outcomes, None if plan.starts else seconds)
        for index, (run, most, tokens) in enumerate(zip(runs, planned, result.tokens, strict=False)):
            if not run.sequence.finish:
                kept = gains[index] = run.sequence.take_round(tokens, result.proposed[index] if result.proposed else 0)
                run.bound -= most - len(tokens)
                run.room -= len(kept) - 1
                if self._limits.drafts.stateful:
                    run.lag = len(kept) + (-1 if plan.unfollowed else run.lag)
        return gains

    def _record_chunks(self, plan: StepPlan, runs: list[Run], result: StepResult) -> list[Output]:
        outputs = []
        for index, vector in zip(plan.pools, result.vectors, strict=True):
            runs[index].sequence.vector = vector
        for index, start in enumerate(plan.starts, plan.decodes):
            if not (sequence := runs[index].sequence).finish:
                sequence.prompt_logprobs += result.scores.get(runs[index].row, ())
                if start + plan.counts[index] == sequence.limit:  # it asked for no tokens
                    outputs.append(self._finish(sequence, "length"))
        return outputs

    def _finish(self, sequence: Sequence, reason: FinishReason) -> Output:
        sequence.finish, self._ending = reason, True
        del self._sequences[sequence.request.key]
        return sequence.report()

    def _preempt(self) -> None:
        run = max(self.running, key=lambda run: run.sequence.rank)
        self._release(run)
        run.sequence.preemptions += 1
        if not self.running:
            self._start_afresh(run.sequence)
        self.waiting.add(run.sequence)

    def _start_afresh(self, sequence: Sequence) -> None:
        """A request that fits, but not even alone: its pages lie scattered over slabs that other groups need."""
        self.cache.flush()
        sequence.cacheable = False
        sequence.restarts += 1

    def _retire(self) -> None:
        """A finished run takes part in no further step, and is released once its last has returned."""
        self._ending, under_way = False, {run for _, runs in self._unseen for run in runs}
        for run in [run for run in self.running if run.sequence.finish]:
            if run in under_way:
                run.room, self._ending = 0, True
            else:
                self._release(run)

    def _release(self, run: Run) -> None:
        run.room, self._refused = 0, None
        self.running.remove(run)
        self._free_rows.append(run.row)
        self.cache.close(run.lease)
