"""NCCL's collectives inside graphs, as far as one GPU can show them."""

import pytest
import torch

from plait.state.group import Group
from tests.ranks.test_same_answers import PARAMS, PROMPTS, SMALL, assert_alike, drafting
from tests.support.checkpoints import greedy
from tests.support.cores import OpenEngine, assert_replayed, meta
from tests.support.ranks import split_engine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "longcat-lite"])
def test_graphs_hold_the_collectives(tiny, name, ranks, monkeypatch):
    captured, call = set(), Group._call

    def noted(group, collective, *arguments):
        if torch.cuda.is_current_stream_capturing():
            captured.add(collective.__name__)
        call(group, collective, *arguments)

    monkeypatch.setattr(Group, "_call", noted)
    checkpoint, options = tiny(name, by_four=True), {**SMALL, "chunked_prefill_size": 64}
    alone = OpenEngine(checkpoint.folder, **options, disable_cuda_graph=True)
    with split_engine(checkpoint.folder, ranks, library="nccl", **options, **drafting(tiny, name)) as engine:
        results = engine.generate(PROMPTS, PARAMS, return_logprob=True)
        assert_alike(results, alone.generate(PROMPTS, PARAMS, return_logprob=True))
        assert sum(meta(results, "spec_num_correct_drafts")) > 0
        checkpoint.assert_greedy(PROMPTS[1], engine.generate(PROMPTS[1], greedy(8)))
        assert_replayed(engine, 8, tails=name != "qwen3.5")
        del engine
    assert captured == {"allreduce", "_allgather_base", "broadcast"}


def test_a_replay_runs_nccls_kernel(tmp_path):
    """Of one rank a plain sum needs no kernel, so this one doubles its terms."""
    group = Group(str(tmp_path / "store"), 0, 1, device := torch.device("cuda", 0), lambda: None)
    group._sum.reduceOp = torch.distributed._make_nccl_premul_sum(2.0)
    x, graph = torch.ones(4096, device=device), torch.cuda.CUDAGraph()
    group.reduce(x + 1)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = group.gather(group.reduce(x + 1))
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [[8] * 4096]
    del graph
    (aborting := group.abort()).join(20)
    assert not aborting.is_alive()
