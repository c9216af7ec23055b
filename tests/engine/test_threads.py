"""The engine takes the cores that it may use, and it and its caller never both keep OpenMP threads."""

import os
import subprocess
import sys

import pytest

from plait.runner.threads import thread_count

SCRIPT = """
import sys, time
import psutil, torch
import plait

def settles_at(count):
    deadline = time.monotonic() + 20
    while psutil.Process().num_threads() != count and time.monotonic() < deadline:
        time.sleep(0.01)
    return psutil.Process().num_threads() == count

def generate():
    engine.generate(input_ids=list(range(200)), sampling_params={"max_new_tokens": 2})

torch.set_num_threads(4)
engine = plait.Engine(sys.argv[1], device="cpu", max_total_tokens=512, skip_tokenizer_init=True)
generate()
time.sleep(0.5)
idle = psutil.Process().num_threads()
torch.ones(1 << 20).sum()
assert settles_at(idle + 3), "the caller has no team"
generate()
assert settles_at(idle), "the caller kept its team"

from plait.engine import loop
loop.release_team = lambda: None
engine.flush_cache()
generate()
assert settles_at(idle + 3), "the idle engine had kept its team"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only on Linux")
def test_whoever_waits_gives_up_its_threads(tiny):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tiny().folder],
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "4"},
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"pods/cpu.max": "400000 100000", "pods/own/cpu.max": "max 100000", "other/cpu.max": "1 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
        ({"cpu/old/cpu.cfs_quota_us": "200000", "cpu/old/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_the_count_follows_the_affinity_and_the_quota(tmp_path, monkeypatch, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "3:cpu,cpuacct:/old\n0::/pods/own"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(12), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert thread_count(64, False, tmp_path) == expected
    assert thread_count(64, True, tmp_path) == expected - (expected == 12)
    assert thread_count(1, False, tmp_path) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert thread_count(64, True, tmp_path) == 64
