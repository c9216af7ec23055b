"""The load generator, against plait."""

from plait.bench.client import Target
from plait.bench.load import measure_load
from plait.bench.workloads import Turn, Workload


def test_a_conversation_reuses_its_own_reply_and_nothing_of_an_earlier_point(server):
    opening = Turn([list(range(start, start + 8)) for start in (0, 50)], [60, 60])
    talk = Workload("talk", [opening, Turn([[1, 2], [3, 4]], [5, 5])], temperature=0.6)
    first, second = (measure_load(Target(server.url, vocabulary=200), talk, concurrency=2) for _ in range(2))
    for point in (first, second):
        assert (point.model, point.failures, point.stand_in_replies) == ("tiny/llama é", {}, 0)
        assert (point.completed, point.prompt_tokens, point.output_tokens) == (4, 2 * (8 + 70), 2 * 65)
    assert first.cached_share == second.cached_share > 0.5
