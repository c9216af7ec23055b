"""A runner over integers. It returns late, accepts drafts at random, and checks every page that is read."""

from collections import defaultdict, deque
from dataclasses import dataclass

from plait.config.memory import PAGE
from plait.config.states import Recurrent, Windowed
from plait.protocol.limits import MAX_DRAFTS
from plait.protocol.request import Logprob
from plait.protocol.step import StepResult

ALPHABET = 50


def fold(digest, token):
    return (digest * 1_000_003 + token + 1) % (2**61 - 1)


def digests(request, tokens):
    """What state holds after each prefix. It depends on the namespace, so that a hit across them is caught."""
    values = [sum(request.namespace.encode())]
    for token in tokens:
        values.append(fold(values[-1], token))
    return values


def next_token(digest):
    return digest % 997 % ALPHABET


def expected_output(request):
    digest, output = digests(request, request.prompt)[-1], []
    while len(output) < request.max_tokens and not request.stop_ids.intersection(output[-1:]):
        output.append(next_token(digest))
        digest = fold(digest, output[-1])
    return output


@dataclass
class Row:
    request: object
    digests: list  # one more than it has tokens
    pages: list  # for each group, index -> page
    followed: int  # tokens that a stateful drafter has computed


class SimulatedRunner:
    """The groups that only a drafter has are written when it catches up, and spoiled by its drafts."""

    def __init__(self, memory, limits, draw, runs_ahead):
        self.lagging = set(range(len(memory.groups))) - {place.group for layer in memory.places for place in layer}
        self.memory, self.limits, self.draw, self.runs_ahead = memory, limits, draw, runs_ahead
        self.rows, self.slabs, self.queue = {}, {}, deque()
        self.accepted_drafts = self.mixed_steps = self.restored_snapshots = self.idle_catch_ups = 0

    def forward(self, plan):
        assert len(self.queue) <= 1, "more than one step is unseen"
        assert sum(plan.counts) <= self.limits.step_tokens and min(plan.counts) > 0
        assert len(set(plan.rows)) == len(plan.rows) and 0 < min(plan.rows) <= max(plan.rows) <= self.limits.rows
        self.queue.append(plan)

    def sample(self, masks):
        return self

    def result(self):
        """Only now does the step run: as late as a device could."""
        plan = self.queue.popleft()
        for join in plan.joins:
            self.rows[join.row] = Row(
                join.request, digests(join.request, join.tokens), [{} for _ in self.memory.groups], len(join.tokens)
            )
        for write in plan.pages:
            self.rows[write.row].pages[write.group].update(enumerate(write.pages, write.start))
        for copy in plan.loads:
            self.restored_snapshots += copy.source is not None
            self._write(
                copy.group, copy.target, 0, "zero" if copy.source is None else self._read(copy.group, copy.source, 0)
            )
        self.mixed_steps += 0 < plan.decodes < len(plan.rows)

        if self.lagging:
            self._follow(plan)
        spans, tokens, targets = [], [], set(range(len(self.memory.groups))) - self.lagging
        for index, (row, count) in enumerate(zip((self.rows[row] for row in plan.rows), plan.counts, strict=True)):
            decoding = index < plan.decodes
            start = len(row.digests) - 2 if decoding else plan.starts[index - plan.decodes]
            kept = self.kept(min(count, 1 + plan.depth)) if decoding else count
            self.accepted_drafts += decoding and kept > 1
            assert start + count < plan.longest and (
                decoding or not row.request.whole or start + count == len(row.digests) - 1
            )
            if index in plan.samples:
                assert decoding or start + count == len(row.digests) - 1
                tokens.append([])
                for _ in range(kept if decoding else 1):
                    tokens[-1].append(next_token(row.digests[-1]))
                    row.digests.append(fold(row.digests[-1], tokens[-1][-1]))
            assert not decoding or count <= 1 + self.limits.drafts.count(plan.depth)
            groups = targets if decoding else targets | self.lagging
            self._store(row, start, kept, count, groups)
            spans.append((row, start, kept, groups))
        for span in spans:  # after every write, so that two sequences on one page are caught
            self._check(*span)
        for copy in plan.saves:
            self._write(copy.group, copy.target, 0, self._read(copy.group, copy.source, 0))
        proposed = [plan.counts[index] - 1 if index < plan.decodes else 0 for index in plan.samples]
        return StepResult(tokens, *self._logprobs(plan, tokens, spans), proposed if plan.depth else [])

    def kept(self, most):
        return self.draw.randint(1, most)

    def _follow(self, plan):
        rows = [self.rows[row] for row in plan.rows[: plan.decodes]]
        assert plan.unfollowed or not plan.depth
        if not plan.unfollowed:
            return
        self.idle_catch_ups += not plan.depth
        lags = [len(row.digests) - 1 - row.followed for row in rows]
        assert sum(lags) <= plan.unfollowed and 0 < min(lags) <= max(lags) <= MAX_DRAFTS + 1
        for row, lag in zip(rows, lags, strict=True):
            drafts = max(self.limits.drafts.expanded(plan.depth) - 1, 0)
            self._store(row, row.followed, lag, lag + drafts, self.lagging)
            self._check(row, row.followed, lag, self.lagging)
            row.followed += lag

    def _logprobs(self, plan, tokens, spans):
        """A scored token's value is the position that predicted it."""
        positions = [
            start + offset for (_, start, *_), count in zip(spans, plan.counts, strict=True) for offset in range(count)
        ]
        sampled = zip(plan.samples, tokens, strict=True)
        return (
            {plan.rows[index]: [Logprob(token, 0, [], []) for token in new] for index, new in sampled},
            {
                score.row: [
                    Logprob(token, positions[at], [], []) for at, token in enumerate(score.targets, score.first)
                ]
                for score in plan.scores
            },
        )

    def _store(self, row, start, kept, count, groups):
        for group, pages in ((group, row.pages[group]) for group in groups):
            if isinstance(self.memory.groups[group].state, Recurrent):
                assert self._read(group, pages[0], 0) == (row.digests[start] if start else "zero")
                self._write(group, pages[0], 0, row.digests[start + kept])
                continue
            for slot in range(start, start + count):
                if slot == start or slot % PAGE == 0:
                    page = self._page(group, pages[slot // PAGE])
                page[slot % PAGE] = row.digests[slot + 1] if slot < start + kept else "rejected"

    def _check(self, row, start, kept, groups):
        for group, pages in ((group, row.pages[group]) for group in groups):
            state = self.memory.groups[group].state
            if isinstance(state, Recurrent):
                assert self._read(group, pages[0], 0) == row.digests[start + kept]
                continue
            oldest = max(0, start - state.window) if isinstance(state, Windowed) else 0
            end, stored = start + kept, []
            for index in range(oldest // PAGE, (end - 1) // PAGE + 1):
                stored += self._page(group, pages[index])
            assert stored[oldest % PAGE :][: end - oldest] == row.digests[oldest + 1 : end + 1]

    def _page(self, group, page):
        slab = page // self.memory.groups[group].pages_per_slab
        assert 1 <= slab <= self.limits.slabs
        owner, pages = self.slabs.get(slab, (None, None))
        if owner != group:  # another group's bytes mean nothing to this one
            _, pages = self.slabs[slab] = (group, defaultdict(lambda: ["stale"] * PAGE))
        return pages[page]

    def _read(self, group, page, offset):
        return self._page(group, page)[offset]

    def _write(self, group, page, offset, value):
        self._page(group, page)[offset] = value
