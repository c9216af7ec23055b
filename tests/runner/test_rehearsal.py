"""Once an engine is ready, no request needs a kernel that it has not loaded."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import plait
from tests.support.checkpoints import greedy, random_ids
from tests.support.drafters import CHAIN, LOOKUP, NEXTN, TREE, assistant, drafted_by
from tests.support.encoders import write_encoder
from tests.support.prediction import PlainPrediction


def test_random_steps_need_no_other_kernels(tiny, tmp_path):
    pytest.importorskip("triton")
    write_encoder(tmp_path, "BertModel")
    few = {"max_running_requests": 24, "chunked_prefill_size": 320}
    cases = [
        {"model_path": tiny("qwen3").folder, **LOOKUP},
        {"model_path": tiny("gemma4").folder, **drafted_by(assistant(tiny("gemma4"), "gemma4")[0], TREE), **few},
        {"model_path": tiny("qwen3-next").folder, **drafted_by(tiny("qwen3.5").folder, CHAIN), **few},
        {"model_path": PlainPrediction(tiny("deepseek-v3"), "deepseek-v3").folder, **NEXTN, **TREE, **few},
        {"model_path": tmp_path},
        {"model_path": tiny("qwen3-moe").folder, "quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "half"},
        {"model_path": tiny("qwen3").folder, "quantization": "int4", "dtype": "half"},
    ]
    command = [sys.executable, "-m", "tests.runner.rehearse_without_gpu", json.dumps(cases, default=str), "60"]
    changes = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        command, env=os.environ | changes, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    for case, line in zip(cases, run.stdout.splitlines(), strict=True):
        found = json.loads(line)
        assert found["ahead"] and not found["late"] and not found["launched"], case


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3", {}), ("qwen3-next", LOOKUP | CHAIN), ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8"})],
)
def test_requests_compile_nothing(tiny, monkeypatch, name, options):
    import triton

    late = []
    with plait.Engine(tiny(name).folder, dtype="bfloat16", max_total_tokens=16384, **options) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, **rest: late.append(fn.name))
        for features in ({}, {"top_p": 0.5}, {"frequency_penalty": 1, "top_k": 3}, {"regex": "[a-z]{20}"}):
            for count, length in ((1, 3), (20, 30), (70, 200)):
                prompts = [random_ids(length + index, seed=index) for index in range(count)]
                params = greedy(6, temperature=1, ignore_eos="regex" not in features, **features)
                engine.generate(input_ids=prompts, sampling_params=params)
        engine.generate(input_ids=random_ids(300), sampling_params=greedy(2), return_logprob=True, logprob_start_len=0)
    assert late == []
