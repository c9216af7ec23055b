"""Every family against transformers. With a GPU, these run the tuned ops under graphs."""

import pytest
import torch

import plait
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from tests.support.checkpoints import HYBRIDS, MIXTURES, RECURRENT, VARIANTS, greedy, random_ids
from tests.support.cores import OpenEngine, assert_replayed, meta
from tests.support.drafters import CHAIN, drafted_by
from tests.support.kernels import GPU, tuned
from tests.support.ranks import split_engine


@pytest.mark.parametrize("name", VARIANTS)
def test_equals_transformers(tiny, name):
    checkpoint, prompts = tiny(name), [random_ids(length, seed=length) for length in (1, 17, 333)]
    with plait.Engine(model_path=checkpoint.folder, dtype="float32", max_total_tokens=2048) as engine:
        results = engine.generate(
            input_ids=prompts, sampling_params=greedy(24), return_logprob=True, logprob_start_len=0
        )
        unscored = engine.generate(input_ids=prompts, sampling_params=greedy(2), return_logprob=True, cache_salt="new")
    for prompt, result, short in zip(prompts, results, unscored, strict=True):
        checkpoint.assert_greedy(prompt, result)
        checkpoint.assert_greedy(prompt, short)  # its last layers ran on one token of the prompt
        expected = checkpoint.logprobs(prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
        scored = result["meta_info"]["input_token_logprobs"]
        assert [token for _, token, _ in scored] == prompt
        assert [value for value, _, _ in scored] == [None, *(pytest.approx(value, abs=1e-3) for value in expected)]


@pytest.mark.parametrize("name", ["phi3", "olmo2"])
def test_fused_projections_and_norms_that_span_heads_on_more_ranks_than_kv_heads(tiny, name):
    checkpoint, prompt = tiny(name, by_four=True), random_ids(50)
    with split_engine(checkpoint.folder, 2 if GPU else 4) as engine:
        checkpoint.assert_greedy(prompt, engine.generate(prompt, greedy(8), return_logprob=True))


def test_longrope_takes_its_long_factors_only_where_a_longer_context_is_asked_for(tiny, caplog):
    checkpoint, prompt = tiny("phi3-longrope"), random_ids(1030)
    assert draw_up(EngineConfig(model_path=str(checkpoint.folder))).target.spec.context_length == 1024
    assert "For up to 4096, give context_length" in caplog.text
    engine = OpenEngine(
        checkpoint.folder, context_length=2048, chunked_prefill_size=500, **drafted_by(checkpoint.folder, CHAIN)
    )
    checkpoint.assert_greedy(prompt, result := engine.generate(prompt, greedy(8), return_logprob=True))
    assert result["meta_info"]["spec_accept_length"] > 2


def test_yarn_in_an_override_replaces_longropes_factors(tiny):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1024}}
    stretched, plain = (
        draw_up(EngineConfig(model_path=str(tiny(name).folder), json_model_override_args=yarn)).target.spec
        for name in ("phi3-longrope", "phi3")
    )
    assert stretched.context_length == 8192 and stretched.ropes[0].scale == plain.ropes[0].scale


@pytest.mark.parametrize("name", ["qwen3", "mistral", "qwen2-mixed", *HYBRIDS, *MIXTURES])
def test_chunks_hits_and_preemption_on_memory_full_of_nan(tiny, name):
    checkpoint = tiny(name)
    engine = OpenEngine(checkpoint.folder, max_total_tokens=512, chunked_prefill_size=16)

    def run(prompts, tokens):
        results = engine.generate(prompts, greedy(tokens), return_logprob=True)
        for prompt, result in zip(prompts, results, strict=True):
            checkpoint.assert_greedy(prompt, result)
        return results

    first = random_ids(340)
    [reply] = run([first], 30)
    hit = 336 if name in RECURRENT else 368  # a snapshot is of the prompt alone
    assert meta(run([first + reply["output_ids"] + random_ids(9, seed=1)], 8), "cached_tokens") == [hit]
    if name in MIXTURES:  # quicker than filling the arena, whose groups the others test
        engine.squeeze(pages=9)
        crowd, tokens = [random_ids(20 + seed, seed) for seed in range(4)], 30
    else:
        crowd = [random_ids(9 + seed, seed) for seed in range(14)]
        tokens = 200 if name == "jet-nemotron" else 90  # its slabs are larger
    assert sum(meta(run(crowd, tokens), "num_retractions")) > 0
    steps = 50 if name in MIXTURES else 100
    assert engine.core.overlapped_steps > steps
    assert_replayed(engine, steps)


@pytest.mark.parametrize("name", ["olmo2", "gemma4", "qwen3.5", "jet-nemotron", "longcat-lite"])
def test_the_tuned_ops_serve_a_whole_model(tiny, name, monkeypatch):
    tiles = pytest.importorskip("plait.ops.cuda.tiles")
    for tile in () if GPU else ("one_row", "pair_up", "pair_down"):  # the interpreter pays for each program
        monkeypatch.setattr(tiles, tile, lambda *_: tiles.Tile(rows=128, depth=128, warps=4))
    checkpoint, prompts = tiny(name), [random_ids(19), random_ids(3, seed=1)]
    engine = OpenEngine(checkpoint.folder, tuned(), chunked_prefill_size=16)
    for prompt, result in zip(
        prompts, engine.generate(prompts, [greedy(4), greedy(2)], return_logprob=True), strict=True
    ):
        checkpoint.assert_greedy(prompt, result)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_types_stay_close(tiny, dtype):
    checkpoint, prompt = tiny("qwen2"), random_ids(50)
    with plait.Engine(model_path=checkpoint.folder, dtype=dtype, max_total_tokens=512) as engine:
        result = engine.generate(input_ids=prompt, sampling_params=greedy(20), return_logprob=True)
    values = torch.tensor([value for value, _, _ in result["meta_info"]["output_token_logprobs"]])
    expected = checkpoint.logprobs(prompt + result["output_ids"])[range(49, 69), result["output_ids"]]
    assert (values - expected).abs().mean() < {"bfloat16": 0.05, "float16": 0.007}[dtype]
