"""Checkpoints whose outputs were recorded elsewhere; each expected.json says how."""

import json

import pytest

import plait
from tests.support.checkpoints import REFERENCES, Oracle, greedy
from tests.support.cores import OpenEngine, assert_replayed, meta
from tests.support.jet import PlainJet

NAMES = ["jet-nemotron", "gemma4", "longcat-ngram"]


def cases_of(name):
    return json.loads((REFERENCES / name / "expected.json").read_text())["cases"]


def check(cases, results):
    for case, result in zip(cases, results, strict=True):
        assert result["output_ids"] == case["greedy_ids"]
        values = [value for value, _, _ in result["meta_info"]["output_token_logprobs"]]
        assert values == pytest.approx(case["logprobs"], abs=1e-3)
    return results


@pytest.mark.parametrize("chunk", [None, 16])
@pytest.mark.parametrize("name", NAMES)
def test_alone_batched_and_on_a_warm_cache(name, chunk):
    cases, options = cases_of(name), {"dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": 2048}
    with plait.Engine(REFERENCES / name, chunked_prefill_size=chunk, **options) as engine:

        def run(cases):
            prompts = [case["prompt_ids"] for case in cases]
            return check(cases, engine.generate(input_ids=prompts, sampling_params=greedy(24), return_logprob=True))

        for case in cases:
            run([case])
        engine.flush_cache()
        run(cases)
        hits = meta(run(cases), "cached_tokens")
    assert hits == ([0] * 4 if name == "jet-nemotron" else [0, 0, 32, 144])  # all are too short for a snapshot


def test_jet_nemotron_resumed_from_a_snapshot(monkeypatch):
    monkeypatch.setattr("plait.cache.manager.MIN_SNAPSHOT", 16)
    cases, engine = cases_of("jet-nemotron"), OpenEngine(REFERENCES / "jet-nemotron")
    for _ in range(2):
        results = check(cases, engine.generate([c["prompt_ids"] for c in cases], greedy(24), return_logprob=True))
    assert meta(results, "cached_tokens") == [0, 0, 32, 144]


@pytest.mark.parametrize("name", NAMES)
def test_under_preemption(name):
    cases = cases_of(name)[-1:] * 8 + cases_of(name) * 2
    engine = OpenEngine(
        REFERENCES / name,
        max_total_tokens=400 if name == "longcat-ngram" else 200,
        chunked_prefill_size=None if name == "jet-nemotron" else 16,
    )
    if name == "longcat-ngram":
        engine.squeeze(pages=21)
    prompts, salts = [case["prompt_ids"] for case in cases], [str(index) for index in range(len(cases))]
    results = engine.generate(prompts, greedy(24), return_logprob=True, cache_salt=salts)
    assert sum(meta(check(cases, results), "num_retractions")) > 0
    assert_replayed(engine, 1)


def test_the_plain_jet_nemotron_is_the_authors_model():
    oracle = Oracle(PlainJet(REFERENCES / "jet-nemotron"))
    for case in cases_of("jet-nemotron"):
        entries = [(value, None, None) for value in case["logprobs"]]
        result = {"output_ids": case["greedy_ids"], "meta_info": {"output_token_logprobs": entries}}
        oracle.assert_greedy(case["prompt_ids"], result)
