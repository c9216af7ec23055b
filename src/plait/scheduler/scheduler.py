"""Admission, the token budget and preemption."""

import time
from bisect import bisect, insort
from collections import deque
from itertools import count

from plait.cache.manager import CacheManager
from plait.config.memory import PAGE
from plait.protocol.limits import GRAPHED_DECODES, Limits
from plait.protocol.request import Output, Request
from plait.protocol.step import Join, Score, StepPlan, StepResult
from plait.scheduler.depth import AdaptiveDepth
from plait.scheduler.sequence import Run, Sequence

_LONGEST_LAG = 2 * PAGE  # tokens that an idle stateful drafter may fall behind, to take them in one pass


class Scheduler:
    """Call `schedule` for a plan and `record` with its result. A plan may be made before the last is recorded."""

    def __init__(self, cache: CacheManager, limits: Limits, share_prefixes: bool = True) -> None:
        self.cache = cache
        self.waiting: list[Sequence] = []
        self.running: list[Run] = []
        self._limits = limits
        self._depths = AdaptiveDepth(limits.drafts.depth) if limits.drafts.adaptive else None
        self._share_prefixes = share_prefixes
        self._sequences: dict[int, Sequence] = {}
        self._arrivals = count()
        self._free_rows = list(range(limits.rows, 0, -1))  # row 0 is for padding
        self._unseen: deque[tuple[StepPlan, list[Run]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        sequence = self._sequences[request.key] = Sequence(request, next(self._arrivals), self._limits.drafts.depth > 0)
        sequence.cacheable &= self._share_prefixes
        self._enqueue(sequence)

    def abort(self, keys: list[int]) -> list[Sequence]:
        """Ends requests, and gives those that had not ended before. No step reports on them again."""
        ended = [sequence for key in keys if (sequence := self._sequences.pop(key, None))]
        for sequence in ended:
            sequence.finish = "abort"
        self.waiting = [sequence for sequence in self.waiting if not sequence.finish]
        self._retire()
        return ended

    @property
    def sampled_keys(self) -> list[int]:
        """Of the requests that gain a token in the newest plan."""
        plan, runs = self._unseen[-1]
        return [runs[index].sequence.request.key for index in plan.samples]

    def schedule(self) -> StepPlan | None:
        """The next step; None if nothing can run until the last one has been recorded."""
        if self._unseen and self._solitary:
            return None
        plan, drafting = StepPlan(), self._limits.drafts.depth > 0 and not self._solitary
        while (batch := self._continue_running(plan, drafting)) is None:
            if self._unseen:
                return None  # its result may free memory, and a victim must have no step under way
            if drafting:  # drafts give way before a request does
                drafting = False
                for run in self.running:
                    self.cache.trim(run.lease, run.bound)
            else:
                self._preempt()
        if self._limits.drafts.stateful:
            self._plan_following(plan, [(run, tokens) for run, tokens in batch if run.bound >= run.prefill])
        self._admit(plan, batch)
        if not batch:
            assert self._unseen or not self.busy, "requests are waiting that no step can serve"
            return None
        offset = 0
        for index, (run, tokens) in enumerate(batch):
            if run.bound < run.prefill:
                self._plan_chunk(plan, run, tokens, offset)
            run.bound += tokens
            run.steps += 1
            if run.bound >= run.prefill and run.sequence.request.max_tokens:
                run.promised += 1
                plan.samples.append(index)
                plan.guided |= run.sequence.guided
            elif run.bound >= run.prefill and run.sequence.request.pooled:
                plan.pools.append(index)
            if run.lease.changed:
                self.cache.sync(run.lease, run.row, plan)
            plan.rows.append(run.row)
            plan.counts.append(tokens)
            offset += tokens
        plan.longest = max(run.bound for run, _ in batch) + 1 + self._limits.drafts.expanded(plan.depth)
        self._unseen.append((plan, [run for run, _ in batch]))
        return plan

    def record(self, result: StepResult, seconds: float) -> list[Output]:
        """Takes the result of the oldest unseen step, and the time that it took."""
        plan, runs = self._unseen.popleft()
        sampled = dict(zip(plan.samples, result.tokens, strict=True))
        for index, vector in zip(plan.pools, result.vectors, strict=True):
            runs[index].sequence.vector = vector
        decodes = plan.decodes
        if self._depths and decodes:
            depth = plan.depth if result.proposed else 0  # if no draft was found, it ran as a plain step
            pairs = zip(plan.counts[:decodes], result.tokens, strict=False)
            outcomes = [(min(depth, planned - 1), len(tokens) - 1) for planned, tokens in pairs]
            self._depths.record(depth, outcomes, None if plan.starts else seconds)
        outputs = []
        for index, (run, planned) in enumerate(zip(runs, plan.counts, strict=True)):
            sequence, tokens = run.sequence, sampled.get(index)
            run.steps -= 1
            if sequence.finish:
                # Tokens past a stop are dropped, but a prompt chunk's pages and snapshot are still good.
                if index >= decodes:
                    self._confirm_chunk(run, planned)
                continue
            added = 0
            if tokens:
                run.promised -= 1
                added = sequence.append(tokens)
                if sequence.request.logprobs:
                    sequence.logprobs += result.logprobs[run.row][:added]
            if index < decodes:
                assert tokens
                run.bound -= planned - len(tokens)
                self._confirm_round(plan, run, added)
                sequence.count_round(result.proposed[index] if result.proposed else 0, len(tokens) - 1, added)
            else:
                self._confirm_chunk(run, planned)
                sequence.prompt_logprobs += result.scores.get(run.row, ())
                if run.confirmed == sequence.limit:  # it asked for no tokens
                    sequence.finish = "length"
            if sequence.finish:
                del self._sequences[sequence.request.key]
            if sequence.finish or sequence.due:
                outputs.append(sequence.report())
        self._retire()
        return outputs

    @property
    def _solitary(self) -> bool:
        return bool(self.running) and self.running[0].sequence.solitary

    def _continue_running(self, plan: StepPlan, drafting: bool) -> list[tuple[Run, int]] | None:
        """How many tokens each running sequence brings, decodes first; None if memory is short."""
        drafts, budget = self._limits.drafts, self._limits.step_tokens
        unfinished = [run for run in self.running if not run.sequence.finish]
        prefilling = [run for run in unfinished if run.bound < run.prefill]
        decoding = [run for run in unfinished if run.bound >= run.prefill and run.room > 0][:budget]
        counts, plan.depth = [1] * len(decoding), 0
        if drafting and decoding:
            depth = self._depth(len(decoding), prompts=bool(prefilling or (self.waiting and self._free_rows)))
            counts = [max(min(1 + drafts.count(depth), run.room, drafts.reach - run.bound), 1) for run in decoding]
            plan.depth = min(depth, max(counts) - 1)
        expanded = drafts.expanded(plan.depth) if drafts.stateful else 0
        batch = list(zip(decoding, counts, strict=True))
        if not all(self.cache.reserve(run.lease, run.bound + max(tokens, expanded), plan) for run, tokens in batch):
            return None
        budget -= sum(counts)
        batch.sort(key=lambda entry: -entry[0].bound)  # attention ends up to a tenth sooner if the longest start first
        for run in prefilling:
            if budget:
                if not (tokens := self._reserve_chunk(plan, run, budget)):
                    return None
                batch.append((run, tokens))
                budget -= tokens
        return batch

    def _depth(self, rows: int, prompts: bool) -> int:
        """Every row gets the same share of the budget, and waiting prompts keep half of what the rows leave."""
        limits, drafts = self._limits, self._limits.drafts
        spare = min(limits.decode_tokens - rows, (limits.step_tokens - rows) // (2 if prompts else 1))
        deepest = bisect(range(1, drafts.depth + 1), spare // rows, key=drafts.count)
        return self._depths.choose(rows, deepest) if self._depths else deepest

    def _plan_following(self, plan: StepPlan, decodes: list[tuple[Run, int]]) -> None:
        """A stateful drafter catches up before it drafts, and now and then while it does not."""
        lags = [run.unfollowed for run, _ in decodes]
        most = min(self._limits.step_tokens, max(2 * len(lags), GRAPHED_DECODES))
        if plan.depth or max(lags, default=0) >= _LONGEST_LAG or sum(lags) + len(lags) > most:
            plan.unfollowed = sum(lags)
        for run, tokens in decodes:
            run.unfollowed = (0 if plan.unfollowed else run.unfollowed) + min(tokens, 1 + plan.depth)

    def _admit(self, plan: StepPlan, batch: list[tuple[Run, int]]) -> None:
        budget = self._limits.step_tokens - sum(tokens for _, tokens in batch)
        while self.waiting and self._free_rows and budget and not self._solitary:
            sequence = self.waiting[0]
            request, known = sequence.request, len(sequence.tokens)
            if (request.whole and known > budget) or (sequence.solitary and self.running):
                return
            if sequence.solitary:
                self.cache.flush()
            namespace = request.namespace if sequence.cacheable else None
            match = self.cache.match(namespace, sequence.tokens, sequence.hit_limit)
            if self.running and not self.cache.has_room(match, known, budget, len(self.running)):
                return
            lease = self.cache.open(match, namespace, sequence.tokens, request)
            run = Run(sequence, self._free_rows[-1], lease, known, match.length, match.length, match.length)
            if not (tokens := self._reserve_chunk(plan, run, budget)):
                self.cache.close(lease)
                if self.running:
                    return
                assert not sequence.solitary, "a request was accepted that does not fit an empty arena"
                self._start_afresh(sequence)
                continue
            if not sequence.preemptions:
                sequence.cached_tokens, sequence.waited = match.length, time.monotonic() - sequence.arrived
            self._free_rows.pop()
            self.waiting.pop(0)
            self.running.append(run)
            plan.joins.append(Join(run.row, request, list(sequence.tokens)))
            batch.append((run, tokens))
            budget -= tokens

    def _reserve_chunk(self, plan: StepPlan, run: Run, budget: int) -> int:
        end = self.cache.chunk_end(run.lease, run.bound, min(run.prefill, run.bound + budget))
        return end - run.bound if self.cache.reserve(run.lease, end, plan) else 0

    def _plan_chunk(self, plan: StepPlan, run: Run, tokens: int, offset: int) -> None:
        sequence, start, end = run.sequence, run.bound, run.bound + tokens
        plan.starts.append(start)
        self.cache.snapshot(run.lease, end, plan)
        if targets := sequence.request.prompt[sequence.unscored + 1 : end + 1]:
            plan.scores.append(Score(run.row, offset + sequence.unscored - start, targets))
            sequence.unscored += len(targets)

    def _confirm_round(self, plan: StepPlan, run: Run, added: int) -> None:
        """Pages are shared and freed only as far as the target and the drafter have both come."""
        before = run.settled
        if not self._limits.drafts.stateful:
            run.settled += added
        elif plan.unfollowed:
            run.settled = run.confirmed + 1
        run.confirmed += added
        if run.settled // PAGE > before // PAGE:
            self.cache.advance(run.lease, run.settled)

    def _confirm_chunk(self, run: Run, tokens: int) -> None:
        run.settled = run.confirmed = run.confirmed + tokens
        self.cache.advance(run.lease, run.confirmed)

    def _preempt(self) -> None:
        run = max(self.running, key=lambda run: run.sequence.rank)
        self._release(run)
        run.sequence.preemptions += 1
        if not self.running:
            self._start_afresh(run.sequence)
        self._enqueue(run.sequence)

    def _start_afresh(self, sequence: Sequence) -> None:
        """A request that fits, but not even alone: its pages lie scattered over slabs that other groups need."""
        self.cache.flush()
        sequence.cacheable = False
        sequence.restarts += 1

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda waiting: waiting.rank)

    def _retire(self) -> None:
        for run in [run for run in self.running if run.sequence.finish and not run.steps]:
            self._release(run)

    def _release(self, run: Run) -> None:
        self.running.remove(run)
        self._free_rows.append(run.row)
        self.cache.close(run.lease)
