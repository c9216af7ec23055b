"""The engine and its caller never both keep OpenMP threads, which would halve the speed of each."""

import subprocess
import sys

import pytest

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
    done = subprocess.run([sys.executable, "-c", SCRIPT, tiny().folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
