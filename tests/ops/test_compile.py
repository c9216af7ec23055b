"""The interpreter accepts code that the compiler refuses, and knows nothing of shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

LARGER_CARDS = [(80, 163 << 10), (90, 227 << 10), (100, 227 << 10)]


@pytest.mark.parametrize(
    ("capability", "shared_bytes"),
    [(89, 99 << 10), *(pytest.param(*card, marks=pytest.mark.long) for card in LARGER_CARDS)],
)
@pytest.mark.only("cuda")
def test_kernels_compile_within_shared_memory(capability, shared_bytes):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability), str(shared_bytes)]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    names = {name for name, _ in kernels}
    assert {"_one_row", "_few_rows", "decode", "merge", "prefill", "_within", "_cutoff", "_race"} <= names
    assert {"_convolve", "_keep_tail", "_delta_step", "solve_chunks", "carry_chunks"} <= names
    assert {"choose", "pair_up", "pair_down", "grouped", "attend", "per_head", "expand", "_ngrams"} <= names
    assert {"packed_row", "packed_rows", "ready", "_gather"} <= names
    assert ("_described" in names) == (capability == 90)
    assert [kernel for kernel in kernels if kernel[1] > shared_bytes] == []
