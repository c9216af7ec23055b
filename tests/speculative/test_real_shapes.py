"""On a GPU, under graphs and run-ahead, at the widths of real models."""

import gc
from pathlib import Path

import pytest
import torch

from plait.bench.run import preset_folder
from tests.runner.test_runner import REAL_SHAPES
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import OpenEngine, meta
from tests.support.drafters import CHAIN, TREE, drafted_by, rewrite_config


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("preset", ["qwen3-0.6b", "jet-nemotron-2b", "gemma-4-e2b"])
def test_in_bfloat16_a_model_accepts_its_own_drafts_and_scores_them_as_it_does_a_prompt(preset, shape):
    """Random weights give nearly flat logits, so noise decides the tokens, and rounding seldom does."""
    prompts = [random_ids(5 + 37 * (seed % 20), seed) for seed in range(40)]
    params = [greedy(20 + seed, temperature=1, seed=seed) for seed in range(40)]
    options = {"load_format": "dummy", "dtype": "bfloat16", "context_length": 2048, "max_total_tokens": 30_000}
    gc.collect()
    with preset_folder(preset) as name:
        folder = rewrite_config(Path(name), **REAL_SHAPES[preset])
        engine = OpenEngine(
            folder, max_running_requests=32, chunked_prefill_size=1024, **options, **drafted_by(folder, shape)
        )
    results = engine.generate(prompts, params, return_logprob=True)
    assert min(engine.runner.passes.replays) > 5 and engine.core.overlapped_steps > 10
    assert sum(meta(results, "completion_tokens")) > (4.5 if shape is CHAIN else 2.8) * sum(
        meta(results, "spec_verify_ct")
    )

    texts = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]
    scored = engine.generate(texts, greedy(0), return_logprob=True, logprob_start_len=[len(p) - 1 for p in prompts])
    drafted = torch.tensor([entry[0] for entries in meta(results, "output_token_logprobs") for entry in entries])
    whole = torch.tensor([entry[0] for entries in meta(scored, "input_token_logprobs") for entry in entries[1:]])
    assert (drafted - whole).abs().mean() < 0.08 * whole.std()
