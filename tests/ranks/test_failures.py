"""Ranks as the processes that they are: how they start and end, and what is refused before they do."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.engine.loop import _take_threads
from plait.runner import device
from plait.runner.runner import Runner
from plait.state.group import Group, RankLostError
from tests.models.test_packed_checkpoints import FOLDER
from tests.server.harness import ENDLESS, Server, eventually, has_ended
from tests.support.checkpoints import greedy
from tests.support.drafters import assistant, drafted_by
from tests.support.kernels import GPU
from tests.support.ranks import RankThread, split_engine

SCRIPT = """
import json, sys, plait, torch
engine = plait.Engine(sys.argv[1], tp_size=2, dtype="float32", device="cpu", skip_tokenizer_init=True)
result = engine.generate(input_ids=[1, 2, 3], sampling_params=dict(temperature=0, max_new_tokens=4))
print(json.dumps([result, engine.get_server_info()["tp_size"], torch.distributed.is_initialized()]), flush=True)
input()
"""
CPU = {"tp_size": 2, "dtype": "float32", "device": "cpu", "skip_tokenizer_init": True}


def ranks_of(process=None):
    children = psutil.Process(process and process.pid).children(recursive=True)
    return [child for child in children if not has_ended(child) and "plait.runner.rank" in child.cmdline()]


def test_a_script_needs_no_guard_and_leaves_nothing_when_it_is_killed(tiny, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen(
        [sys.executable, script, tiny().folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as own:
        result, size, shared_group = json.loads(own.stdout.readline())
        [rank] = ranks_of(own)
        sockets = [socket for each in (rank, psutil.Process(own.pid)) for socket in each.net_connections()]
        rank.send_signal(signal.SIGSTOP)  # so that it cannot see its input close
        own.kill()
    tiny().assert_greedy([1, 2, 3], result)
    assert (size, shared_group) == (2, False) and {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    eventually(lambda: has_ended(rank))
    assert not list(tmp_path.glob("plait-*"))


@pytest.mark.parametrize("library", ["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_rank_that_dies_fails_the_running_request_and_later_ones(tiny, library, monkeypatch, caplog):
    options = CPU
    if library == "nccl":
        options = CPU | {"device": "cuda", "max_running_requests": 2, "disable_prefill_cuda_graph": True}
        monkeypatch.setenv("PLAIT_RANKS_SHARE_GPU", "nccl")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with plait.Engine(tiny().folder, **options, **ENDLESS, chunked_prefill_size=64) as engine:
        stream = engine.generate(input_ids=[1, 2], sampling_params=greedy(400_000), stream=True)
        next(stream), next(stream)
        [rank] = ranks_of()
        rank.kill()
        with pytest.raises(plait.EngineError, match="Rank 1 was killed"):
            list(stream)
        with pytest.raises(plait.EngineError, match="Rank 1 was killed"):
            engine.generate(input_ids=[1])
    assert not rank.is_running() and not caplog.records
    assert not [thread for thread in threading.enumerate() if thread.name == "plait-ranks"]


def test_a_server_whose_idle_rank_hangs_fails_its_probe(tiny):
    with Server(tiny().folder, tp=2, dist_timeout=3, dtype="float32").ready() as server:
        body = {"input_ids": [1, 2], "sampling_params": greedy(3)}
        tiny().assert_greedy([1, 2], server.post("/generate", **body))
        [rank] = ranks_of(server.process)
        rank.send_signal(signal.SIGSTOP)
        eventually(lambda: server.http.get("/health").status_code == 503)
        answer = server.send("/generate", **body)
        assert answer.status_code == 503 and "Rank 1 has been silent for 3 seconds" in answer.text
        eventually(lambda: has_ended(rank))


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr("plait.runner.team.start_module", partial(RankThread, collects=True))
    monkeypatch.setattr("plait.runner.team._Follower.silence", property(lambda _: 0.0, lambda *_: None), raising=False)


def test_a_rank_that_still_beats_but_takes_no_step(tiny, threads, monkeypatch):
    monkeypatch.setattr(Runner, "follow", lambda self, plans: list(plans))
    with (
        plait.Engine(tiny().folder, **CPU, dist_timeout=1) as engine,
        pytest.raises(plait.EngineError, match="held up"),
    ):
        engine.generate(input_ids=[1, 2])


def test_a_fault_in_another_ranks_share_is_refused_with_its_cause(tmp_path, threads):
    path = shutil.copytree(FOLDER / "ct-fp8-channel", tmp_path / "model") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.up_proj.weight_scale"][-1] = torch.nan
    save_file(tensors, path)
    with pytest.raises(plait.ConfigError, match=r"On rank 1: .*up_proj\.weight_scale gives no finite scales"):
        plait.Engine(path.parent, **CPU)


def test_a_collective_that_fails_on_another_rank_alone_ends_the_load(tiny, threads, monkeypatch):
    def reduce(group, number):
        if group.index and number > 1:
            raise RankLostError("no room for its buffers")
        return least(group, number)

    least = Group.least
    monkeypatch.setattr(Group, "least", reduce)
    with pytest.raises(plait.EngineError, match="On rank 1: A collective failed: no room for its buffers"):
        plait.Engine(tiny().folder, **CPU)


def test_memory_that_runs_out_on_another_rank_alone_is_refused_with_advice(tiny, threads, monkeypatch, caplog):
    def build(model, kit, *more):
        if kit.ranks.index:
            raise RuntimeError("CUDA error: out of memory")
        return Runner(model, kit, *more)

    monkeypatch.setattr("plait.runner.load.Runner", build)
    with pytest.raises(plait.ConfigError, match=r"On rank 1: .*ran out of memory as it started.*mem_fraction_static"):
        plait.Engine(tiny().folder, **CPU)
    assert "Traceback" not in caplog.text


def test_an_option_that_cannot_travel(tiny):
    with pytest.raises(plait.ConfigError, match=r"numpy\.float64.*plain Python values"):
        plait.Engine(tiny().folder, **CPU, hf_overrides={"rms_norm_eps": np.float64(1e-5)})
    assert not ranks_of()


def test_ranks_divide_the_threads_and_leave_later_threads_theirs(monkeypatch):
    def after(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: (work(), torch.get_num_threads())[1]).result()

    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    before = after(lambda: None)
    after(lambda: torch.set_num_threads(4))
    counts = [after(lambda: _take_threads(False, 2)) for _ in range(2)], after(lambda: None)
    after(lambda: torch.set_num_threads(before))
    assert counts == ([2, 2], 4)


def test_a_rank_that_ends_before_they_meet(tiny, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    with pytest.raises(plait.EngineError, match="Rank 1 ended with status 1"):
        plait.Engine(tiny().folder, **CPU)
    assert not ranks_of()


@pytest.mark.skipif(GPU, reason="its ranks must be threads")
def test_the_rank_with_the_least_memory_sizes_every_arena(tiny, monkeypatch):
    main = threading.current_thread()
    monkeypatch.setattr(device, "free_bytes", lambda _: (8 if threading.current_thread() is main else 1) << 30)
    with split_engine(tiny().folder, 2, max_total_tokens=None) as engine:
        engine.generate([1], greedy(2))
        assert engine.runner.limits == engine.runners[0].limits and engine.runner.limits.memory.free == 1 << 29


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"tp_size": 3}, "tp_size 3 cannot split the model's 6 query heads and 2 KV heads.*; use 1, 2, 6.$"),
        ("qwen3.5", {"tp_size": 6}, "the model's 2 recurrent heads.*; use 1, 2.$"),
        ("jet-nemotron", {"tp_size": 4}, "the model's 2 recurrent heads.*; use 1, 2.$"),
        ("longcat-lite", {"tp_size": 6, "hf_overrides": {"emb_split_num": 1}}, "3 n-gram tables.*; use 1, 2, 3.$"),
        ("gemma4", {"tp_size": 6}, "the drafter's 4 query heads.*; use 1, 2.$"),
        ("llama", {"tp_size": 2, "model_impl": "transformers"}, "cannot be split, so leave out tp_size"),
        ("llama", {"tp_size": 0}, "tp_size"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_before_anything_starts(tiny, name, options, message):
    drafter = drafted_by(assistant(tiny(name), name)[0]) if name == "gemma4" else {}
    with pytest.raises(plait.ConfigError, match=message):
        draw_up(EngineConfig.parse({"model_path": tiny(name).folder, **options, **drafter}))


def test_too_few_gpus_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(plait.ConfigError, match="tp_size 2 needs the GPUs 1 to 2, but torch sees 2"):
        plait.Engine(tiny().folder, **CPU | {"device": "cuda:1"})
    assert not ranks_of()
