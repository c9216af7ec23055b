"""Sampling parameters through the engine, against transformers' logits."""

import json
from collections import Counter

import pytest
import torch

from plait.protocol.limits import SCORED_AT_ONCE
from tests.support.checkpoints import EOS, greedy, random_ids
from tests.support.cores import OpenEngine, meta

PROMPT = random_ids(21)


def ids(engine, params, prompt=PROMPT):
    return engine.generate(input_ids=prompt, sampling_params=params)["output_ids"]


def test_a_seed_gives_the_same_tokens_in_any_batch(engine, tiny):
    seeded = greedy(40, temperature=1.2, top_p=0.95, seed=-7)
    alone = ids(engine, seeded)
    assert alone != ids(engine, {**seeded, "seed": -6}) and alone != ids(engine, greedy(40))
    prompts = [random_ids(30, seed) for seed in range(1, 8)] + [PROMPT]
    params = [greedy(60, temperature=1, frequency_penalty=1)] * 7 + [seeded]
    assert engine.generate(input_ids=prompts, sampling_params=params)[-1]["output_ids"] == alone
    crowded = OpenEngine(tiny().folder, max_total_tokens=448, chunked_prefill_size=64).generate(prompts, params)[-1]
    assert crowded["output_ids"] == alone and crowded["meta_info"]["num_retractions"] > 0


@pytest.mark.parametrize("seed", [None, 3])
def test_samples_of_one_request_differ_and_repeat_only_with_a_seed(engine, seed):
    first, second = (
        [
            tuple(r["output_ids"])
            for r in engine.generate(input_ids=PROMPT, sampling_params=greedy(12, temperature=1, n=4, seed=seed))
        ]
        for _ in range(2)
    )
    assert len(set(first)) == 4
    assert (first == second) == (seed is not None)


def test_draws_follow_the_filtered_distribution(engine, tiny):
    results = engine.generate(input_ids=[5], sampling_params=greedy(1, temperature=0.7, top_k=4, n=600, seed=0))
    best = tiny().logprobs([5])[-1].topk(4)
    counts, expected = Counter(result["output_ids"][0] for result in results), (best.values / 0.7).softmax(0) * 600
    assert set(counts) == set(best.indices.tolist())
    assert ((torch.tensor([counts[token] for token in best.indices.tolist()]) - expected) ** 2 / expected).sum() < 16.3


def test_repetition_penalty_equals_transformers(engine, tiny):
    expected = tiny().model.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=40, repetition_penalty=1.6, eos_token_id=None
    )
    assert ids(engine, greedy(40, repetition_penalty=1.6)) == expected[0, 21:].tolist() != ids(engine, greedy(40))


def test_frequency_presence_and_bias_count_every_output_token_with_a_step_queued_ahead(tiny):
    params = greedy(30, frequency_penalty=0.7, presence_penalty=-0.5, logit_bias={"7": 6, 9: 5.5})
    output = OpenEngine(tiny().folder).generate(PROMPT, params)["output_ids"]
    scores = tiny().logprobs(PROMPT + output)[20:-1]
    scores[:, 7] += 6
    scores[:, 9] += 5.5
    for position in range(30):
        for token, count in Counter(output[:position]).items():
            scores[position, token] -= 0.7 * count - 0.5
    assert output == scores.argmax(1).tolist() and output.count(7) > 1


def test_a_row_keeps_nothing_of_its_last_request(tiny):
    engine = OpenEngine(tiny().folder, max_running_requests=1)
    engine.generate(
        PROMPT, greedy(5, temperature=2, top_k=9, logit_bias={3: 100}, presence_penalty=2), return_logprob=True
    )
    tiny().assert_greedy(PROMPT, engine.generate(PROMPT, greedy(20)))


def test_min_new_tokens_bars_every_stop_token(engine):
    params = {"temperature": 0, "logit_bias": {EOS: 100, 5: 90}, "stop_token_ids": [5]}
    assert ids(engine, params) == [EOS]
    output = ids(engine, {**params, "min_tokens": 6})
    assert len(output) == 7 and output[-1] == EOS and 5 not in output


@pytest.mark.parametrize("params", [{"temperature": 0.01}, {"top_k": 1}, {"top_p": 0.1}, {"logit_bias": {3: 100}}])
def test_logprobs_are_the_models_own_before_any_filter(engine, tiny, params):
    result = engine.generate(
        input_ids=PROMPT,
        sampling_params={**greedy(5, temperature=1), **params},
        return_logprob=True,
        top_logprobs_num=3,
        token_ids_logprob=[8, 2],
    )
    json.dumps(result, allow_nan=False)
    expected, info = tiny().logprobs(PROMPT + result["output_ids"])[20:], result["meta_info"]
    for position, row in enumerate(expected[:-1]):
        own, top = info["output_token_logprobs"][position], info["output_top_logprobs"][position]
        chosen = info["output_token_ids_logprobs"][position]
        assert [token for _, token, _ in top + chosen] == [*row.topk(3).indices.tolist(), 8, 2]
        assert all(value == pytest.approx(row[token].item(), abs=1e-3) for value, token, _ in [own, *top, *chosen])


def test_streamed_logprobs_are_each_tokens_own_in_a_mixed_batch(engine):
    call = {
        "input_ids": [random_ids(9, seed) for seed in range(3)],
        "sampling_params": greedy(8),
        "return_logprob": [True, False, True],
        "top_logprobs_num": [1, 0, 4],
    }
    whole = engine.generate(**call)
    last = {chunk["index"]: chunk["meta_info"] for chunk in engine.generate(**call, stream=True)}
    assert "output_token_logprobs" not in last[1]
    for index, width in ((0, 1), (2, 4)):
        assert last[index]["output_top_logprobs"] == whole[index]["meta_info"]["output_top_logprobs"]
        assert [len(top) for top in last[index]["output_top_logprobs"]] == [width] * 8
        assert [top[0] for top in last[index]["output_top_logprobs"]] == last[index]["output_token_logprobs"]


def test_prompt_logprobs_are_complete_cached_or_not_and_made_in_slices(tiny, monkeypatch):
    engine, prompt, heights = OpenEngine(tiny().folder, chunked_prefill_size=300), random_ids(700), []
    logits = engine.runner.model.logits
    monkeypatch.setattr(engine.runner.model, "logits", lambda hidden: heights.append(len(hidden)) or logits(hidden))
    expected = tiny().logprobs(prompt)[range(699), prompt[1:]].tolist()
    for start, cached in ((0, 0), (0, 0), (400, 400), (699, 688)):
        [result] = engine.generate(
            [prompt], greedy(0), return_logprob=True, logprob_start_len=start, top_logprobs_num=1
        )
        first, *rest = result["meta_info"]["input_token_logprobs"]
        assert first == (None, prompt[start], None) and result["meta_info"]["input_top_logprobs"][0] is None
        assert [value for value, _, _ in rest] == pytest.approx(expected[start:], abs=1e-3)
        assert (result["output_ids"], meta([result], "cached_tokens")) == ([], [cached])
    assert max(heights) == SCORED_AT_ONCE


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_the_callers_default_dtype_changes_nothing(tiny, default):
    params = {"top_p": 0.05, "repetition_penalty": 1.05, "presence_penalty": 0.3, "logit_bias": {7: 0.3}, "seed": 1}

    def run():
        result = OpenEngine(folder).generate(PROMPT, params | {"max_new_tokens": 20}, return_logprob=True)
        return result["meta_info"]["output_token_logprobs"]

    folder = tiny().folder
    expected = run()
    torch.set_default_dtype(default)
    try:
        assert run() == expected
    finally:
        torch.set_default_dtype(torch.float32)
