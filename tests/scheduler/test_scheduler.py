import os
import random
from collections import Counter, defaultdict
from itertools import count

import pytest
import torch

from plait.cache.manager import CacheManager
from plait.config.memory import PAGE, plan_memory
from plait.config.states import Buffer, Paged, Recurrent, SharedFrom, Windowed
from plait.engine.core import Core
from plait.engine.guides import Guides
from plait.protocol.limits import Drafts, Limits
from plait.protocol.params import SamplingParams
from plait.protocol.request import LogprobOptions, Request
from plait.scheduler.scheduler import Scheduler
from tests.scheduler.simulator import ALPHABET, SimulatedRunner, expected_output

SEEDS = int(os.environ.get("SCHEDULER_SEEDS", 42))
FULL, WINDOW, STATE = Paged(1, 8), Windowed(1, 24, 40), Recurrent((Buffer((900,), "float32"),))
MODELS = {
    "paged": [[FULL, FULL]],
    "windowed": [[WINDOW]],
    "recurrent": [[STATE]],
    "paged and windowed": [[FULL], [WINDOW], [SharedFrom(1)], [Windowed(1, 8, 7)]],
    "all three": [[STATE], [FULL], [WINDOW], [STATE]],
}
NO_DRAFTS = Drafts()
DRAFTS = [
    NO_DRAFTS,
    Drafts(depth=4, most=4),
    Drafts(depth=3, most=3, stateful=True),
    Drafts(depth=4, most=5, branches=3, stateful=True),  # its drafter runs more nodes than are verified
    Drafts(depth=6, most=6, stateful=True, adaptive=True, reach=90),
]
DRAFTER = [[Paged(1, 16)], [Windowed(1, 16, 20)], [Recurrent((Buffer((700,), "float32"),))]]


class World:
    def __init__(
        self,
        model,
        tokens=4000,
        chunk=64,
        rows=8,
        drafts=NO_DRAFTS,
        runs_ahead=True,
        seed=0,
        share=True,
        spare=0,
        **more,
    ):
        drafter = DRAFTER[: 1 + seed % 3] if drafts.stateful else ()
        self.draw, self.memory = random.Random(seed), plan_memory(MODELS[model], "bfloat16", drafter)
        slabs = self.memory.slabs_to_hold(tokens, chunk) + spare
        limits = Limits(slabs=slabs, rows=rows, step_tokens=chunk, request_tokens=tokens, drafts=drafts, **more)
        self.cache = CacheManager(self.memory, slabs)
        self.runner = SimulatedRunner(self.memory, limits, self.draw, runs_ahead)
        self.scheduler = Scheduler(self.cache, limits, share)
        self.core, self.keys = (
            Core(self.scheduler, self.runner, count().__next__, Guides(torch.device("cpu"), limits)),
            count(),
        )
        self.requests, self.outputs = {}, defaultdict(list)

    def text(self, length):
        return [self.draw.randrange(ALPHABET) for _ in range(length)]

    def add(self, prompt, max_tokens, **fields):
        request = Request(key=next(self.keys), prompt=prompt, params=SamplingParams(), max_tokens=max_tokens, **fields)
        self.requests[request.key] = request
        self.scheduler.add(request)
        return request.key

    def step(self):
        for output in self.core.step():
            assert not any(earlier.finish for earlier in self.outputs[output.key][-1:])
            self.outputs[output.key].append(output)

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.busy:
                return
            self.step()
        pytest.fail("the scheduler makes no progress")

    def run(self, prompt, max_tokens=4, **fields):
        key = self.add(prompt, max_tokens, **fields)
        self.finish()
        assert self.tokens(key) == expected_output(self.requests[key])
        return self.outputs[key][-1]

    def tokens(self, key):
        return [token for output in self.outputs[key] for token in output.tokens]

    def assert_nothing_leaked(self):
        assert self.cache.pool.held_bytes == 0 and not self.runner.queue
        assert sorted(self.scheduler._free_rows) == list(range(1, self.runner.limits.rows + 1))
        self.cache.flush()
        assert self.cache.pool.free_slabs == self.cache.pool.slabs
        assert not self.cache._tree._root.children


def traffic(model, seed):
    """Conversations, repeats, aborts and bursts, in an arena that is often too small."""
    draw = random.Random(seed)
    long = seed % 3 == 0  # enough for snapshots, and room to keep some
    tokens, chunk = draw.choice([420, 700] if long else [100, 150, 420]), draw.choice([5, 16, 100, 800])
    rows, drafts, spare = draw.choice([1, 3, 12, 12]), draw.choice(DRAFTS), draw.choice([2, 8, 40] if long else [0, 1])
    world = World(model, tokens, chunk, rows, drafts, seed % 4 > 0, seed, seed % 7 > 0, spare, short_step_tokens=12)
    histories, aborted = [[], world.text(tokens * 2 // 3)], set()
    for _ in range(14):
        base = draw.choice([histories[1] if long else [], histories[1], draw.choice(histories)])
        kept = draw.choice([len(base), draw.randint(0, len(base))])
        prompt = (base[:kept] + world.text(draw.randint(0, 40)))[: tokens - 1] or [1]
        room = tokens - len(prompt)
        key = world.add(
            prompt,
            min(room, draw.choice([0, 1, 20, 70, 70, min(room, 150)])),
            stop_ids=frozenset(world.text(draw.randint(0, 1))),
            namespace=draw.choice(["", "", "", "other"]),
            logprobs=draw.choice([None, None, LogprobOptions(prompt_start=draw.randrange(len(prompt)))]),
            reusable=draw.choice([None, draw.randint(1, len(prompt))]),
            opens_turn=(None, True, False)[len(prompt) % 3],
            whole=tokens <= chunk and draw.random() < 0.2,
            priority=draw.choice([0, 0, 1]),
            incremental=draw.random() < 0.5,
            streamed=len(prompt) % 4 == 0,
        )
        histories.append(prompt + expected_output(world.requests[key]))
        for _ in range(draw.choice([0, 0, 1, 5, 40])):
            world.step()
        if draw.random() < 0.2:
            aborted.add(victim := draw.randint(0, key))
            world.scheduler.abort([victim])
    world.finish()
    return world, aborted


@pytest.mark.parametrize("model", MODELS)
def test_random_traffic_gives_every_request_its_own_answer(model):
    seen = Counter()
    for seed in range(SEEDS * (2 if model == "all three" else 1)):  # whose hits are rare
        world, aborted = traffic(model, seed)
        for key, request in world.requests.items():
            expected, tokens, outputs = expected_output(request), world.tokens(key), world.outputs[key]
            if key in aborted:
                assert tokens == expected[: len(tokens)], seed
                continue
            assert tokens == expected, seed
            assert outputs[-1].finish == ("stop" if request.stop_ids & set(expected[-1:]) else "length")
            if request.logprobs:
                scored = [(entry.value + 1, entry.token) for output in outputs for entry in output.prompt_logprobs]
                assert scored == list(enumerate(request.prompt))[request.logprobs.prompt_start + 1 :], seed
                assert [entry.token for output in outputs for entry in output.logprobs] == tokens
            assert outputs[-1].cached_tokens < len(request.prompt) and not (request.whole and outputs[-1].cached_tokens)
            seen.update(hits=outputs[-1].cached_tokens > 0, preemptions=outputs[-1].preemptions)
        world.assert_nothing_leaked()
        runner = world.runner
        seen.update(drafts=runner.accepted_drafts, mixed=runner.mixed_steps, ahead=world.core.overlapped_steps)
        seen.update(idle=runner.idle_catch_ups)
    assert min(seen["hits"], seen["drafts"], seen["mixed"], seen["ahead"], seen["idle"]) > 10
    assert seen["preemptions"] > 10 or model == "recurrent"  # whose state never grows


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("chunk", [16, 300])
@pytest.mark.parametrize("drafts", DRAFTS[1:])
def test_a_request_that_only_just_fits_finishes(model, chunk, drafts):
    world = World(model, tokens=512, chunk=chunk, drafts=drafts, seed=2)
    for prompt in (511, 300, 1):
        output = world.run(world.text(prompt), 512 - prompt)
        assert output.finish == "length" and output.preemptions <= 2
    world.assert_nothing_leaked()


def test_a_request_that_twice_cannot_grow_though_alone_finishes():
    world = World("paged", tokens=420, chunk=100, drafts=DRAFTS[2], seed=2)
    key, other = world.add(world.text(387), 33), world.add([1], 30)
    sequence, reserve = world.scheduler._sequences[key], world.cache.reserve
    world.cache.reserve = lambda lease, length, plan: (
        (length <= 400 or sequence.solitary) and reserve(lease, length, plan)
    )
    world.finish()
    assert sequence.solitary
    assert all(world.tokens(each) == expected_output(world.requests[each]) for each in (key, other))


@pytest.mark.parametrize("model", MODELS)
def test_a_second_turn_resumes_at_the_end_of_the_first(model):
    world = World(model, spare=20)
    prompt = world.text(400)
    reply = world.run(prompt, 50, reusable=390).tokens
    recurrent = STATE in {group.state for group in world.memory.groups}
    assert world.run(prompt + reply + world.text(20)).cached_tokens == (384 if recurrent else 448)
    assert world.run(prompt[:390] + world.text(99)).cached_tokens == 384
    assert world.run(prompt + reply, namespace="other").cached_tokens == 0
    assert world.runner.restored_snapshots == 2 * recurrent


@pytest.mark.parametrize("model", ["paged", "windowed", "paged and windowed", "all three"])
def test_a_shared_beginning_is_a_hit_by_the_third_request(model):
    world = World(model, chunk=100, spare=20)
    shared = world.text(410)
    hits = [world.run(shared + world.text(200)).cached_tokens for _ in range(3)]
    assert hits == [0, 400 if model == "paged" else 0, 400]


@pytest.mark.parametrize("drafts", DRAFTS[1:3], ids=["stateless", "stateful"])
@pytest.mark.parametrize("model", ["paged and windowed", "all three"])
def test_a_shared_beginning_is_a_hit_with_a_drafter_wherever_chunks_and_pages_fall(model, drafts):
    for shared, chunk in ((1500, 512), (1500, 77), (1504, 188), (400, 100), (399, 512), (401, 33)):
        world = World(model, chunk=chunk, drafts=drafts, seed=2, spare=20)
        beginning = world.text(shared)
        hits = [world.run([*beginning, own, *world.text(60)], 20).cached_tokens for own in range(3)]
        assert hits[2] == shared // PAGE * PAGE and world.runner.accepted_drafts


@pytest.mark.parametrize("roles", [True, False], ids=["chat", "ids"])
@pytest.mark.parametrize("model", ["paged and windowed", "all three"])
def test_the_state_where_a_turn_opened_outlives_that_of_its_tool_calls(model, roles):
    """The next turn drops the thoughts, and so departs from the tree many tool calls back."""
    world = World(model, tokens=3000, spare=12)
    history = world.text(300)
    for _ in range(2):
        history = history + world.text(100)
        prompt, opened, first_call = history, len(history), None
        for call in range(14):
            output = world.run(prompt, 40, opens_turn=call == 0 if roles else None)
            assert output.cached_tokens >= len(prompt) - 100 - PAGE or len(prompt) == 400
            prompt = prompt + output.tokens + world.text(60)
            first_call = first_call or prompt
        # What the first call left is gone, though it is newer.
        assert world.cache.match("", first_call, len(first_call)).length == (opened - 1) // PAGE * PAGE


def test_short_prefixes_get_no_snapshot():
    world = World("all three", spare=20)
    prompt = world.text(250)
    assert [world.run(prompt).cached_tokens for _ in range(3)] == [0, 0, 0]


def test_memory_behind_a_window_is_freed():
    world = World("windowed", chunk=32)
    world.add(world.text(1000), 500)
    most = 0
    while world.scheduler.busy:
        world.step()
        most = max(most, world.cache.pool.held_bytes // world.memory.groups[0].page_bytes)
    assert 0 < most * PAGE <= WINDOW.window + 2 * 32 + PAGE


def test_the_least_recently_used_prefix_goes_first():
    world = World("paged", tokens=1024)
    old, used, new = (world.text(400) for _ in range(3))
    for prompt in (used, old, used, new):
        world.run(prompt)
    assert world.run(used).cached_tokens == 384
    assert 0 < world.run(old).cached_tokens < 384  # its end was evicted before its beginning


def test_samples_of_one_prompt_share_its_pages():
    world = World("paged", chunk=2000)
    prompt = world.text(320)
    for _ in range(4):
        world.add(prompt, 10)
    for _ in range(4):
        world.step()
    assert world.cache.pool.held_bytes == (20 + 4) * world.memory.groups[0].page_bytes


@pytest.mark.parametrize("model", MODELS)
def test_long_prompts_that_arrive_together_are_computed_once(model):
    world = World(model, tokens=9000, chunk=4000, spare=20)
    prompt = world.text(650)
    keys = [world.add(prompt, 3) for _ in range(4)]
    world.finish()
    assert [world.outputs[key][-1].cached_tokens for key in keys] == [0, 640, 640, 640]
    assert all(world.tokens(key) == expected_output(world.requests[key]) for key in keys)


def test_in_a_full_cache_hits_overtake_a_miss_but_only_so_many():
    world = World("paged", tokens=1024, rows=1)
    world.run(cached := world.text(801))
    miss = world.add(world.text(900), 1)
    for _ in range(99):
        world.add(cached, 1)
    world.finish()
    assert 32 < list(world.outputs).index(miss) <= 65


def test_a_long_prompt_does_not_stall_decodes():
    world = World("paged", chunk=16, runs_ahead=False)
    stream = world.add([1], 100, incremental=True)
    world.add(world.text(600), 1)
    for steps in range(1, 30):
        world.step()
        assert len(world.tokens(stream)) == steps


def steps_beside_a_decode(streamed, prompts, **fields):
    world, sizes = World("paged", tokens=9000, chunk=256, rows=16, short_step_tokens=32), []
    world.add([1], 400, incremental=True, streamed=streamed)
    world.step()
    keys = [world.add(world.text(length), 1, **fields) for length in prompts]
    while not all(world.outputs[key] for key in keys):
        world.step()
        sizes += [sum(plan.counts) for plan in world.runner.queue if plan.starts]
    assert all(world.tokens(key) == expected_output(world.requests[key]) for key in keys)
    return sizes


def test_steps_are_short_while_a_request_streams():
    assert steps_beside_a_decode(True, [31 * 100]) == [32] * 100
    assert steps_beside_a_decode(False, [255 * 4]) == [256] * 4


def test_steps_are_long_while_many_prompts_wait():
    sizes = steps_beside_a_decode(True, [255] * 10)
    assert sizes[:6] == [256] * 6 and max(sizes[6:]) == 32


def test_a_prompt_that_cannot_be_cut_runs_beside_a_stream():
    assert steps_beside_a_decode(True, [200, 100], whole=True) == [201, 101]


def test_decodes_are_planned_longest_first():
    world = World("paged", runs_ahead=False)
    for length in (5, 30, 12):
        world.add(world.text(length), 9)
    world.step()
    lengths = {run.row: run.bound for run in world.scheduler.running}
    assert [lengths[row] for row in world.scheduler.schedule().rows] == [30, 12, 5]


def test_higher_priority_is_admitted_first():
    world = World("paged", rows=1)
    keys = [world.add([1, 2], 3, priority=priority) for priority in (0, 5, 0, 9)]
    world.finish()
    assert list(world.outputs) == [keys[3], keys[1], keys[0], keys[2]]


@pytest.mark.parametrize("drafts", [NO_DRAFTS, DRAFTS[2]], ids=["plain", "drafting"])
@pytest.mark.parametrize("steps", [0, 2, 12], ids=["queued", "prefilling", "decoding"])
def test_an_abort_frees_everything_within_a_step(steps, drafts):
    world = World("all three", drafts=drafts, spare=5)
    prompt = world.text(400)
    keys = [world.add(prompt, 1000) for _ in range(3)]
    for _ in range(steps):
        world.step()
    assert any(len(run.sequence.tokens) > 400 for run in world.scheduler.running) == (steps == 12)
    world.scheduler.abort([*keys, 12345])
    assert (world.cache.pool.held_bytes > 0) == (steps > 0)  # a step that is under way keeps its pages
    world.step()
    assert not world.scheduler.busy and not world.outputs
    world.assert_nothing_leaked()


def test_a_prompt_that_waits_for_memory_is_not_matched_again_in_every_step(monkeypatch):
    world, matches = World("paged", tokens=1600, chunk=1600), count()
    world.run(first := world.text(700), 1)
    running, waiting = world.add(world.text(600), 200), world.add(first + world.text(700), 1)
    match = world.cache.match
    monkeypatch.setattr(world.cache, "match", lambda *arguments: (next(matches), match(*arguments))[1])
    while not world.outputs[running]:
        assert not world.outputs[waiting]
        world.step()
    world.finish()
    assert world.tokens(waiting) == expected_output(world.requests[waiting]) and next(matches) < 9
