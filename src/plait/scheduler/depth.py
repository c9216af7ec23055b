"""Chooses how deep to draft, from the acceptance and the step times that it has seen.

Steps run in short epochs of one depth. Most take the depth that promises the most tokens a second. The others try
another, to keep the estimates fresh, and may lose only a small share of the time.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import fmean, median

_DEPTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47)  # with the root, these fill tiles and graphs
_STEPS, _TRIAL_STEPS = 9, 4  # in an epoch
_TRIAL_SHARE = 0.015  # of the time
_FORGETTING = 0.98  # of acceptance, for each sequence in each step
_PRIOR_RATE, _PRIOR_WEIGHT = 0.7, 1.0


class Acceptance:
    """For each level, how often its draft was kept when all those before it were."""

    def __init__(self, depth: int) -> None:
        self._kept, self._tried = [0.0] * depth, [0.0] * depth
        self._age = 0

    def record(self, outcomes: Sequence[tuple[int, int]]) -> None:
        """Each sequence's levels and accepted drafts. Old counts fade only when new ones can take their place."""
        self._age += min(len(outcomes), 16)
        if not any(levels for levels, _ in outcomes):
            return
        fading, self._age = _FORGETTING**self._age, 0
        self._kept, self._tried = ([count * fading for count in counts] for counts in (self._kept, self._tried))
        for levels, accepted in outcomes:
            for level in range(min(levels, accepted + 1)):
                self._tried[level] += 1
                self._kept[level] += level < accepted

    def tokens(self) -> list[float]:
        """That a sequence gains in a step, at each depth. A level seldom reached is taken to be like the one before."""
        rates = [_PRIOR_RATE]
        for kept, tried in zip(self._kept, self._tried, strict=True):
            rates.append((kept + _PRIOR_WEIGHT * rates[-1]) / (tried + _PRIOR_WEIGHT))
        return list(accumulate(accumulate(rates[1:], mul), initial=1.0))


@dataclass
class _Costs:
    """Step times at about one batch size, in plain steps. They come from neighbouring epochs, so drift cancels."""

    slope: float  # a guess at what a level costs, until one has been timed
    known: dict[int, float] = field(default_factory=lambda: {0: 1.0})
    last: tuple[int, float] | None = None  # the previous epoch's depth and seconds a step

    def __getitem__(self, depth: int) -> float:
        depths = sorted(self.known)
        if len(depths) == 1:
            return 1 + self.slope * depth
        index = bisect(depths, depth)
        low, high = depths[index - 1 : index + 1] if index < len(depths) else (0, depths[-1])
        return self.known[low] + (self.known[high] - self.known[low]) * (depth - low) / (high - low)

    def learn(self, depth: int, seconds: float) -> None:
        last, self.last = self.last, (depth, seconds)
        if last is None or last[0] == depth:
            return
        seen = self[last[0]] * seconds / last[1]
        if depth:
            self.known[depth] = max(math.sqrt(seen * self.known.get(depth, seen)), 1.0)
        elif last[0] not in self.known:
            self.known[last[0]] = max(last[1] / seconds, 1.0)
        else:  # a plain step is the unit, so all the others change
            self.known = {
                other: max(cost / math.sqrt(seen), 1.0) if other else 1.0 for other, cost in self.known.items()
            }


@dataclass
class _Epoch:
    depth: int
    steps: int
    done: int = 0
    seconds: list[float] = field(default_factory=list)  # of those that could be timed


@dataclass
class _Load:
    """What is known at about one batch size."""

    costs: _Costs
    epoch: _Epoch | None = None
    savings: float = 0.0  # plain steps that trials may lose
    trials: int = 0


class AdaptiveDepth:
    def __init__(self, deepest: int) -> None:
        self._depths = sorted({depth for depth in _DEPTHS if depth < deepest} | {deepest})
        self._acceptance = Acceptance(deepest)
        self._loads: dict[int, _Load] = {}

    def choose(self, rows: int, deepest: int) -> int:
        load = self._load(rows)
        if load.epoch is None or load.epoch.depth > deepest or load.epoch.done >= load.epoch.steps:
            load.epoch = self._next_epoch(load, [depth for depth in self._depths if depth <= deepest])
        return load.epoch.depth

    def record(self, depth: int, outcomes: Sequence[tuple[int, int]], seconds: float | None) -> None:
        """`seconds` is None if the step also held prompts."""
        self._acceptance.record(outcomes)
        load = self._load(len(outcomes))
        epoch = load.epoch
        if epoch is None or epoch.depth != depth:
            return
        if epoch.done and seconds is not None:  # the first may pay for compiling and catching up
            epoch.seconds.append(max(seconds, 1e-9))
        epoch.done += 1
        load.savings += _TRIAL_SHARE * load.costs[depth]
        if epoch.done == epoch.steps and len(epoch.seconds) > 1:
            usual = median(epoch.seconds)
            load.costs.learn(depth, fmean(min(each, 3 * usual) for each in epoch.seconds))

    def _load(self, rows: int) -> _Load:
        size = round(2 * math.log2(rows))
        if size not in self._loads:
            self._loads[size] = _Load(_Costs(slope=0.1 + rows / 256))
        return self._loads[size]

    def _next_epoch(self, load: _Load, depths: list[int]) -> _Epoch:
        tokens, costs, last = self._acceptance.tokens(), load.costs, load.epoch
        rates = {depth: tokens[depth] / costs[depth] for depth in depths}
        best = max(depths, key=rates.__getitem__)
        if len(depths) > 1 and last and last.steps == _STEPS:
            index = depths.index(best)
            others = sorted({0, *depths[max(index - 1, 0) : index + 2]} - {best})
            trial = others[load.trials % len(others)] if best else max(depths[1:], key=rates.__getitem__)
            loss = _TRIAL_STEPS * costs[trial] * max(1 - rates[trial] / rates[best], 0.05)
            first_comparison = best and len(costs.known) == 1 and len(last.seconds) > 1
            if loss <= load.savings or first_comparison:
                load.savings, load.trials = 0.0, load.trials + 1
                return _Epoch(trial, _TRIAL_STEPS)
        return _Epoch(best, _STEPS)
