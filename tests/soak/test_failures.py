"""Killed processes, full disks and a full GPU. Each must give a clear error, and leave no process and no file."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import zmq

import plait
from plait.config.engine import EngineConfig
from plait.engine.frontend import Frontend
from plait.engine.process import ProcessLink
from plait.runner.runner import Runner
from tests.server.harness import ENDLESS, PATIENCE, Server, eventually, has_ended, parse_events
from tests.support.checkpoints import greedy

SMALL = {"dtype": "float32", "max_total_tokens": 512, "max_running_requests": 2, "skip_tokenizer_init": True}
PLAIN = {"input_ids": [1, 2], "sampling_params": greedy(3)}
GUIDED = {"text": "a", "sampling_params": {"regex": "[ab]{300000}", "max_new_tokens": 200_000}}


def descendant(server, module):
    children = psutil.Process(server.process.pid).children(recursive=True)
    [child] = [child for child in children if not has_ended(child) and module in child.cmdline()]
    return child


@contextmanager
def streaming(server):
    with server.http.stream("POST", "/generate", json={**GUIDED, "stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(20):
            next(lines)
        yield lines


@contextmanager
def full_disk(*processes):
    """No file of theirs can grow, whether it is the log or shared memory."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        yield
    finally:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    ("victim", "words"),
    [
        ("server", None),
        pytest.param("plait.engine.child", "The engine's process was killed", marks=pytest.mark.long),
        pytest.param("plait.runner.rank", "Rank 1 was killed", marks=pytest.mark.long),
    ],
)
def test_a_server_outlives_a_full_disk_and_a_mask_worker_and_a_kill_leaves_nothing(tiny, victim, words):
    options = ENDLESS | {"tp": 2, "dtype": "float32", "incremental_streaming_output": True, "log_requests": True}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(tiny().folder, env=os.environ | {"TMPDIR": scratch}, log_level="info", **options).ready() as server,
    ):
        parent = psutil.Process(server.process.pid)
        with full_disk(parent, server.child):
            refusal = server.send("/generate", **GUIDED)
            assert refusal.status_code == 503 and "no room for them" in refusal.text and "too large" in refusal.text
            tiny().assert_greedy([1, 2], server.post("/generate", **PLAIN))
        with streaming(server) as lines:
            masker = descendant(server, "plait.text.masker")
            assert os.readlink(f"/proc/{masker.pid}/fd/0") == os.devnull  # the engine's socket would outlive the engine
            masker.kill()
            *results, last = parse_events(lines)
        assert "their process has ended" in last["error"]["message"]
        assert set("".join(result["text"] for result in results)) <= {"a", "b"}  # no token went unmasked
        with streaming(server) as lines:
            family = parent.children(recursive=True)
            assert len(family) == 4  # the engine, a rank, a mask worker, and the process that tries grammars
            assert not [m for each in family for m in each.memory_maps() if m.path.startswith("/dev/shm")]
            if victim == "server":
                parent.kill()
                with pytest.raises(httpx.TransportError):
                    list(lines)
            else:
                descendant(server, victim).kill()
                assert words in parse_events(lines)[-1]["error"]["message"]
                assert server.http.get("/health").status_code == 503
                parent.terminate()
                assert server.process.wait(PATIENCE) == 0
        eventually(lambda: all(map(has_ended, family)))
        assert not list(Path(scratch).glob("plait*"))


@pytest.mark.parametrize(
    ("owner", "name", "kind"), [(tempfile, "mkdtemp", OSError), (zmq.Socket, "bind", zmq.ZMQError)]
)
def test_a_temporary_folder_without_room_for_a_socket(tiny, monkeypatch, owner, name, kind):
    def full(*arguments):
        raise kind(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config, link = EngineConfig.parse({"model_path": tiny().folder, **SMALL}), ProcessLink(60)
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        monkeypatch.setattr(owner, name, full)
        with pytest.raises(plait.ConfigError, match=r"temporary folder .*No space left.*set TMPDIR"):
            Frontend(config, link)
        assert link.child is None and not os.listdir(scratch)


def test_a_temporary_folder_without_room_for_the_tokenizer(tiny, tmp_path, monkeypatch):
    folder = tiny().folder
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        pytest.raises(plait.ConfigError, match=r"temporary folder .*too large.*set TMPDIR"),
        full_disk(psutil.Process()),
    ):
        plait.Engine(folder, device="cpu")
    assert not os.listdir(tmp_path)


NO_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79 GiB"),
    RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    MemoryError(),
]


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.mark.parametrize("error", NO_MEMORY, ids=repr)
@pytest.mark.parametrize("where", ["plait.runner.load.usable_share", "plait.runner.load.Runner"])
def test_memory_that_runs_out_at_the_start(tiny, monkeypatch, caplog, where, error):
    monkeypatch.setattr(where, raising(error))
    with pytest.raises(plait.ConfigError, match=r"^.*ran out of memory.*lower mem_fraction_static.*$"):
        plait.Engine(tiny().folder, **SMALL)
    assert not caplog.records


@pytest.mark.parametrize("error", NO_MEMORY, ids=repr)
def test_memory_that_runs_out_in_a_step(tiny, monkeypatch, caplog, error):
    with plait.Engine(tiny().folder, **SMALL) as engine:
        monkeypatch.setattr(Runner, "sample", raising(error))
        for _ in range(2):
            with pytest.raises(plait.EngineError, match=r"^The engine ran out of memory in a step.*start it again\.$"):
                engine.generate(**PLAIN)
    assert not caplog.records


def test_no_memory_for_masks_fails_only_the_request_that_needs_them(tiny, monkeypatch):
    monkeypatch.setattr("plait.engine.mask_workers.shared", raising(NO_MEMORY[0]))
    with plait.Engine(tiny().folder, **SMALL | {"skip_tokenizer_init": False}) as engine:
        with pytest.raises(plait.EngineError, match=r"no room for them.*CUDA out of memory"):
            engine.generate("a", {"regex": "ab"})
        tiny().assert_greedy([1, 2], engine.generate(**PLAIN))
        monkeypatch.undo()
        assert engine.generate("a", {"regex": "ab"})["text"] == "ab"


HOG = """
import torch
held, size = [], 1 << 36
while size >= 1 << 21:
    try:
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
print(flush=True)
input()
"""
ALONE_ON_THE_GPU = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it fills the GPU; run it without -n")


@contextmanager
def full_gpu():
    with subprocess.Popen([sys.executable, "-c", HOG], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:
        try:
            assert hog.stdout.readline()
            yield
        finally:
            hog.kill()


@pytest.mark.gpu
@ALONE_ON_THE_GPU
def test_a_gpu_that_is_full_before_the_start(tiny):
    command = [sys.executable, "-m", "plait", "serve", tiny().folder, "--port=0", "--device=cuda"]
    with full_gpu():
        run = subprocess.run([*command, "--log-level=warning"], capture_output=True, text=True, timeout=PATIENCE)
    [line] = run.stderr.splitlines()
    assert run.returncode == 1 and ("ran out of memory" in line or "does not fit" in line)


@pytest.mark.gpu
@ALONE_ON_THE_GPU
def test_a_gpu_that_fills_up_beside_a_running_engine(tiny):
    options = SMALL | ENDLESS | {"device": "cuda", "disable_cuda_graph": True, "incremental_streaming_output": True}
    with plait.Engine(tiny().folder, **options, chunked_prefill_size=65_536) as engine:
        stream = engine.generate(input_ids=[1, 2], sampling_params=greedy(400_000), stream=True)
        next(stream)
        torch.cuda.empty_cache()  # or what the rehearsal has left would serve the large step
        with full_gpu():
            for call in (lambda: engine.generate(None, greedy(1), [3] * 60_000), lambda: list(stream)):
                with pytest.raises(plait.EngineError, match="ran out of memory in a step"):
                    call()
    with plait.Engine(tiny().folder, **SMALL, device="cuda", disable_cuda_graph=True) as engine:
        tiny().assert_greedy([1, 2], engine.generate(**PLAIN))
