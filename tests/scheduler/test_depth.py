"""The adaptive depth, on a simulated machine whose costs and acceptance are known."""

import random

import pytest

from plait.protocol.limits import Drafts
from plait.scheduler.depth import AdaptiveDepth
from tests.scheduler.test_scheduler import World


def run(chooser, draw, rate, cost, steps, rows=1):
    """Tokens a second for each row, in plain steps. Times are noisy, drift, and now and then stall."""
    tokens = seconds = 0
    for step in range(steps):
        depth = chooser.choose(rows, 7)
        accepted = [next((n for n in range(depth) if draw.random() > rate), depth) for _ in range(rows)]
        noise = draw.uniform(0.9, 1.1) * (1 + step / steps) * (20 if draw.random() < 0.005 else 1)
        chooser.record(depth, [(depth, n) for n in accepted], 0.01 * cost(depth) * noise)
        tokens, seconds = tokens + 1 + sum(accepted) / rows, seconds + cost(depth)
    return tokens / seconds


def best(rate, cost):
    return max(sum(rate**level for level in range(depth + 1)) / cost(depth) for depth in range(8))


COSTS = {
    "cheap": lambda depth: 1 + 0.02 * depth,
    "a step up": lambda depth: 1.3 + 0.03 * depth if depth else 1,
    "dear": lambda depth: 1 + 0.6 * depth,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [0, 0.2, 0.6, 0.9])
@pytest.mark.parametrize("cost", COSTS)
def test_it_comes_close_to_the_best_fixed_depth_and_costs_little_where_that_is_none(cost, rate, seed):
    speed = run(AdaptiveDepth(7), random.Random(seed), rate, COSTS[cost], 3000)
    assert speed > max(0.9 * best(rate, COSTS[cost]), 0.95)


def test_it_follows_the_text_and_the_load():
    chooser, draw, cost = AdaptiveDepth(7), random.Random(0), COSTS["a step up"]
    for _ in range(2):
        assert run(chooser, draw, 0.05, cost, 1000) > 0.95
        assert run(chooser, draw, 0.9, cost, 1000) > 0.85 * best(0.9, cost)
        assert run(chooser, draw, 0.9, lambda depth: 1 + depth, 1000, rows=64) > 0.95


def test_a_given_depth_is_used_and_an_adaptive_one_falls_to_none():
    proposed = []
    for adaptive in (False, True):
        world, elapsed = World("paged", drafts=Drafts(depth=4, most=4, adaptive=adaptive), runs_ahead=False), [0]
        world.runner.kept = lambda most, elapsed=elapsed: elapsed.append(elapsed[-1] + most) or 1
        world.core._clock = lambda elapsed=elapsed: elapsed[-1]
        proposed.append(world.run([1], 1001).rounds.proposed)
    assert proposed[0] == 4 * 1000 - 10 and proposed[1] < 60


def test_drafts_leave_every_row_its_token_and_prompts_their_share():
    world = World("paged", chunk=40, rows=12, drafts=Drafts(depth=6, most=6), runs_ahead=False)
    for _ in range(8):
        world.add([1], 200)
    world.step()
    world.add(world.text(300), 1)
    assert world.scheduler.schedule().counts == [3] * 8 + [16]


def test_it_follows_the_acceptance_while_every_step_holds_a_prompt():
    chooser = AdaptiveDepth(7)
    for right in (False, True, False):
        depths = []
        for _ in range(600):
            depths.append(depth := chooser.choose(8, 7))
            chooser.record(depth, [(depth, depth * right)] * 8, None)
        assert sum(depths[300:]) / 300 == pytest.approx(7 * right, abs=0.5)


@pytest.mark.parametrize("runs_ahead", [True, False])
@pytest.mark.parametrize("kept", [1, 7, 21])
def test_drafts_never_cost_a_request_its_place(runs_ahead, kept):
    world = World("paged", tokens=96, drafts=Drafts(depth=20, most=20), runs_ahead=runs_ahead)
    world.runner.kept = lambda most: min(most, kept)
    keys = [world.add(world.text(10), 37) for _ in range(2)]
    world.finish()
    assert [world.outputs[key][-1].preemptions for key in keys] == [0, 0]
