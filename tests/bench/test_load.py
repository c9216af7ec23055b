"""The load generator, against a mock."""

import asyncio
import statistics
from contextlib import aclosing
from itertools import pairwise

import pytest

from plait.bench.client import Client, Target
from plait.bench.load import arrivals, measure_load, percentiles, token_gaps
from plait.bench.workloads import Turn, Workload, agent, sized
from tests.bench.mock import Mock, event

SMALL = sized(6, (10, 10), (7, 7))
TALK = Workload("talk", [Turn([[turn, 10], [turn, 20]], [2, 3]) for turn in range(3)], temperature=0.0)
FINISHED = {"choices": [{"text": "", "finish_reason": "stop"}]}


def test_what_is_sent_and_what_is_counted():
    extra = {"response_format": {"type": "json_object"}, "temperature": None}
    with Mock(per_chunk=3, delay=0.003, key="secret") as mock:
        point = measure_load(Target(mock.url + "/v1/", "secret", extra_body=extra, vocabulary=50), SMALL)
    for body in mock.bodies:
        prompt = body.pop("prompt")
        assert len(prompt) == 10 and max(prompt) < 50
        assert body == {
            "model": "first",
            "max_tokens": 7,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "response_format": {"type": "json_object"},
        }
    assert (point.completed, point.prompt_tokens, point.output_tokens, point.cached_share) == (6, 60, 42, 0.5)
    assert (point.failures, point.short_replies, point.tokens_per_second) == ({}, 0, 42 / point.seconds)
    assert 0 < point.first_token_ms["p50"] <= point.end_to_end_ms["p50"] <= 1000 * point.seconds
    assert point.end_to_end_ms["p50"] > 9  # the mock's own delays, which no machine can shorten


@pytest.mark.parametrize(("plain", "counts"), [(False, [4, 4, 1]), (True, [3, 3, 3])])
def test_a_chunk_s_tokens_come_from_usage_or_are_shared_evenly(plain, counts):
    async def complete(url):
        async with aclosing(Client(Target(url))) as client:
            return await client.complete({"prompt": [1], "max_tokens": 9})

    with Mock(per_chunk=4, plain=plain) as mock:
        assert [count for _, count in asyncio.run(complete(mock.url)).chunks] == counts


def test_each_token_of_a_chunk_is_one_gap():
    gaps = token_gaps([(1.0, 5), (1.5, 1), (3.5, 8), (4.5, 1)])
    assert gaps == [(0.5, 1), (0.25, 8), (1.0, 1)]
    assert percentiles(gaps) == {"p50": 250, "p90": 500, "p99": 1000}
    assert percentiles(token_gaps([(1.0, 5)])) == {}


@pytest.mark.parametrize(("requests", "concurrency", "peak"), [(6, 1, 1), (6, 3, 3), (128, None, 128)])
def test_concurrency_is_reached_and_never_passed(requests, concurrency, peak):
    with Mock(together=peak) as mock:
        point = measure_load(Target(mock.url, timeout=60), sized(requests, (4, 4), (2, 2)), concurrency)
    assert (point.completed, mock.peak) == (requests, peak)


def test_arrivals_are_poisson():
    gaps = [later - earlier for earlier, later in pairwise(arrivals(5000, 20))]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.05, 0.05], rel=0.05)
    assert arrivals(3, None) == [0, 0, 0]


def test_arrivals_wait_for_their_time_and_not_for_replies():
    with Mock(together=6) as mock:
        point = measure_load(Target(mock.url, timeout=60), SMALL, rate=50)
    assert (point.completed, mock.peak) == (6, 6) and point.seconds > 0.9 * arrivals(6, 50)[-1]


def test_every_point_has_new_prompts_and_keeps_what_they_share():
    opening = Workload("opening", agent(2).turns[:1], temperature=0.0)
    with Mock(per_chunk=64) as mock:
        for _ in range(2):
            measure_load(Target(mock.url), opening)
    first, second, third, fourth = (body["prompt"] for body in mock.bodies)
    assert first[:1500] == second[:1500] and third[:1500] == fourth[:1500]
    assert first[:4] != third[:4] and first[1500:1504] != second[1500:1504]


@pytest.mark.parametrize("plain", [False, True])
def test_a_turn_follows_its_own_conversation_s_reply(plain):
    with Mock(plain=plain) as mock:
        point = measure_load(Target(mock.url), TALK, concurrency=1)
    prompts = [body["prompt"] for body in mock.bodies]
    assert [len(prompt) for prompt in prompts] == [2, 6, 10, 2, 7, 12]
    for before, after in [*pairwise(prompts[:3]), *pairwise(prompts[3:])]:
        assert after[: len(before)] == before
        assert plain or after[len(before) : len(before) + 2] == [before[-1] + 1, before[-1] + 2]
    assert (point.stand_in_replies, point.cached_share is None) == (4 * plain, plain)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (503, "HTTP 503: The queue is full."),
        (event({"error": {"message": "The engine died."}}), "an error in the stream: The engine died."),
        (event({"choices": [{"text": "cut"}]}), "no finish_reason"),
        (event(FINISHED), "no usage"),
        (b"data: <html>\n\n", "not in OpenAI's format"),
        ("drop", "the connection failed"),
    ],
)
def test_a_failure_is_counted_and_explained_and_so_are_the_turns_it_cost(fault, cause):
    with Mock(faults={1: fault}) as mock:
        point = measure_load(Target(mock.url), TALK, concurrency=1)
    failed, unsent = point.failures
    assert cause in failed and "not sent" in unsent and list(point.failures.values()) == [1, 1]
    assert (point.completed, point.output_tokens) == (4, 2 + 9)


def test_a_stuck_server_costs_one_timeout():
    with Mock(faults=dict.fromkeys(range(6), "hang")) as mock:
        point = measure_load(Target(mock.url, model="named", timeout=0.05), SMALL, concurrency=2)
    assert point.failures == {
        "not sent, since an earlier request timed out": 4,
        "no whole reply within the timeout of 0.05 s": 2,
    }
    assert (point.completed, point.tokens_per_second, point.first_token_ms) == (0, 0, {})


def test_a_reply_that_ends_early_with_no_text_still_counts():
    usage = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 1}}
    with Mock(faults={0: event(FINISHED) + event(usage)}) as mock:
        point = measure_load(Target(mock.url), sized(1, (10, 10), (7, 7)))
    assert (point.completed, point.short_replies, point.output_tokens) == (1, 1, 1) and point.first_token_ms
