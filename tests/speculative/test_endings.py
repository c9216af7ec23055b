"""Limits, stops and reports, where a round brings several tokens."""

import shutil

import pytest

import plait
from plait.runner.runner import Runner
from plait.scheduler.sequence import Sequence
from tests.support.checkpoints import EOS, greedy, random_ids
from tests.support.cores import OpenEngine, meta
from tests.support.drafters import (
    CHAIN,
    LOOKUP,
    NEXTN,
    TREE,
    assistant,
    blurred,
    drafted_by,
    narrowed,
    noise,
    rewrite_config,
)
from tests.support.prediction import PlainPrediction

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def sure(tiny):
    """Every draft is accepted: after the first token, a round brings five."""
    options = {"dtype": "float32", "max_total_tokens": 2048, "max_running_requests": 8, "chunked_prefill_size": 128}
    with plait.Engine(tiny().folder, **options, **drafted_by(tiny().folder)) as engine:
        yield engine


def counts(result):
    keys = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts", "spec_accept_length")
    return tuple(result["meta_info"][key] for key in keys)


def test_results_count_rounds_and_drafts(sure, engine, tiny):
    ahead = OpenEngine(tiny().folder, max_running_requests=2, **drafted_by(tiny().folder))
    assert counts(ahead.generate(PROMPT, greedy(13))) == (3, 9, 9, 13 / 3)
    assert counts(sure.generate(input_ids=PROMPT, sampling_params=greedy(13))) == (3, 9, 9, 13 / 3)
    assert counts(sure.generate(input_ids=PROMPT, sampling_params=greedy(1))) == (0, 0, 0, 0)
    assert "spec_verify_ct" not in engine.generate(input_ids=PROMPT, sampling_params=greedy(3))["meta_info"]


@pytest.mark.parametrize(("limit", "reason", "length"), [(9, "stop", 8), (8, "stop", 8), (7, "length", 7)])
def test_the_earlier_of_a_stop_token_and_the_limit_decides_inside_a_round(sure, engine, limit, reason, length):
    whole = engine.generate(input_ids=PROMPT, sampling_params=greedy(9))["output_ids"]
    assert whole[7] not in whole[:7]
    params = greedy(limit, stop_token_ids=[whole[7]])
    result = sure.generate(input_ids=PROMPT, sampling_params=params, return_logprob=True)
    assert result["output_ids"] == whole[:length] and result["meta_info"]["finish_reason"]["type"] == reason
    assert len(result["meta_info"]["output_token_logprobs"]) == result["meta_info"]["completion_tokens"] == length


@pytest.mark.parametrize(("limit", "reason", "length"), [(10, "stop", 8), (8, "stop", 8), (7, "length", 7)])
@pytest.mark.parametrize("end", ["eos", "string"])
def test_the_earlier_of_the_end_and_the_limit_decides_in_a_round_that_was_planned_ahead(
    tiny, sure, monkeypatch, end, limit, reason, length
):
    """Not knowing what the step before accepted, the host lets the second round run past the limit."""
    [letter] = tiny().tokenizer.encode("a", add_special_tokens=False)
    params = {"temperature": 0, "max_new_tokens": limit, "logit_bias": {letter: 100}, "stop": "a" * 8}
    if end == "eos":
        params |= {"logit_bias": {letter: 100, EOS: 200}, "min_new_tokens": 7, "stop": None}
    sampled, take = [], Sequence.take_round
    monkeypatch.setattr(Sequence, "take_round", lambda self, new, n: sampled.append(len(new)) or take(self, new, n))
    monkeypatch.setattr(Runner, "runs_ahead", property(lambda self: True), raising=False)
    *_, result = sure.generate("x", params, stream=True, return_logprob=True)
    info = result["meta_info"]
    assert sampled[0] == 5 and 1 + sum(sampled[:2]) > length
    assert result["output_ids"] == ([letter] * 7 + [EOS if end == "eos" else letter])[:length]
    assert result["text"] == ("" if (end, reason) == ("string", "stop") else "a" * 7)
    assert info["finish_reason"]["type"] == reason
    assert len(info["output_token_logprobs"]) == info["completion_tokens"] == length


def test_nothing_past_a_stop_string_is_sent_or_counted(sure, tiny):
    [letter] = tiny().tokenizer.encode("a", add_special_tokens=False)
    chunks = list(sure.generate("x", greedy(30, logit_bias={letter: 100}, stop="aaa"), stream=True))
    assert [chunk["text"] for chunk in chunks] == ["", ""] and chunks[-1]["output_ids"] == [letter] * 3
    assert counts(chunks[-1]) == (1, 4, 2, 3)


@pytest.mark.parametrize("least", [2, 4, 5, 6, 7])
def test_min_new_tokens_counts_the_earlier_tokens_of_a_round(sure, engine, least):
    params = {"temperature": 0, "logit_bias": {EOS: 100}, "min_new_tokens": least}
    own, plain = (each.generate(input_ids=PROMPT, sampling_params=params) for each in (sure, engine))
    assert own["output_ids"] == plain["output_ids"] and own["output_ids"].index(EOS) == least
    assert counts(own)[0] == -(-least // 5)


@pytest.mark.parametrize("shape", [None, CHAIN, TREE], ids=["no drafter", "chain", "tree"])
def test_min_new_tokens_counts_the_tokens_of_a_step_that_the_host_has_not_seen(tiny, shape):
    engine = OpenEngine(tiny().folder, max_running_requests=8, **drafted_by(tiny().folder, shape) if shape else {})
    params = [{"temperature": 0, "logit_bias": {EOS: 200, 5: 100}, "min_new_tokens": least} for least in range(1, 9)]
    results = engine.generate([PROMPT] * 8, params)
    assert [result["output_ids"] for result in results] == [[5] * least + [EOS] for least in range(1, 9)]
    assert engine.core.overlapped_steps > 1 and (not shape or counts(results[-1])[2] > 4)


def test_each_token_of_a_streamed_round_has_its_own_alternatives_in_a_mixed_batch(sure, tiny):
    prompts, widths = [random_ids(9, seed) for seed in range(3)], [1, 0, 4]
    call = {"input_ids": prompts, "sampling_params": greedy(11), "return_logprob": [True, False, True]}
    wholes = sure.generate(**call, top_logprobs_num=widths)
    chunks = list(sure.generate(**call, top_logprobs_num=widths, stream=True))
    for index, (prompt, width, whole) in enumerate(zip(prompts, widths, wholes, strict=True)):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert [chunk["output_ids"] for chunk in own] == [whole["output_ids"][:count] for count in (1, 6, 11)]
        best = tiny().logprobs(prompt + whole["output_ids"])[8:-1].topk(width)
        for result in (*own, whole):
            tops, count = result["meta_info"].get("output_top_logprobs", []), len(result["output_ids"])
            assert len(tops) == (count if width else 0)
            for top, values, tokens in zip(tops, best.values.tolist(), best.indices.tolist(), strict=False):
                assert [entry[1] for entry in top] == tokens
                assert [entry[0] for entry in top] == pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize("ahead", [True, False])
@pytest.mark.parametrize("drafter", ["tree", "lookup"])
def test_each_token_has_its_own_alternatives_beside_a_prompt_that_is_scored(tiny, drafter, ahead):
    def run(options):
        engine = OpenEngine(tiny().folder, max_running_requests=4, chunked_prefill_size=32, **options)
        engine.runner.runs_ahead = ahead
        keywords = {"return_logprob": [True, False, True], "logprob_start_len": [-1, -1, 0]}
        return engine.generate([PROMPT, [4], random_ids(400)], narrowed(30), top_logprobs_num=[3, 0, 1], **keywords)

    results, expected = run(LOOKUP | CHAIN if drafter == "lookup" else drafted_by(blurred(tiny()), TREE)), run({})
    assert meta(results, "spec_num_correct_drafts")[0] > 0 and "output_top_logprobs" not in results[1]["meta_info"]
    for index, key in ((0, "output_top_logprobs"), (2, "output_top_logprobs"), (2, "input_top_logprobs")):
        own, plain = (
            [x for top in r[index]["meta_info"][key][1:] for e in top for x in e[:2]] for r in (results, expected)
        )
        assert own == pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize("drafter", ["lookup", "tree", "assistant", "prediction"])
def test_drafts_shrink_at_the_end_of_the_context(tiny, drafter):
    checkpoint = tiny("qwen3.5" if drafter == "prediction" else "gemma4")
    folder = assistant(checkpoint, "gemma4")[0] if drafter == "assistant" else checkpoint.folder
    options = LOOKUP | CHAIN if drafter == "lookup" else drafted_by(folder, TREE)
    if drafter == "prediction":
        options = NEXTN | TREE | {"model_path": PlainPrediction(checkpoint, "qwen3.5").folder}
    prompts, params = [random_ids(length) for length in (20, 61, 62, 63)], narrowed(None)
    limits = {"context_length": 64, "max_running_requests": 4}
    results, plain = (OpenEngine(checkpoint.folder, **limits, **own).generate(prompts, params) for own in (options, {}))
    assert [result["output_ids"] for result in results] == [result["output_ids"] for result in plain]
    assert meta(results, "finish_reason") == [{"type": "length", "length": length} for length in (44, 3, 2, 1)]
    assert meta(results, "spec_num_correct_drafts")[0] > 0 and meta(results, "spec_num_proposed_drafts")[2:] == [0, 0]


@pytest.mark.parametrize(("allowed", "drafts"), [("0", 22), ("1", 240)])
def test_drafts_end_with_the_drafters_shorter_context(tiny, tmp_path, monkeypatch, caplog, allowed, drafts):
    monkeypatch.setenv("PLAIT_ALLOW_LONGER_CONTEXT", allowed)
    short = rewrite_config(shutil.copytree(tiny().folder, tmp_path / "short"), max_position_embeddings=40)
    result = OpenEngine(tiny().folder, max_running_requests=2, **drafted_by(short)).generate(PROMPT, greedy(301))
    tiny().assert_greedy(PROMPT, result)
    assert counts(result)[1:3] == (drafts, drafts) and ("made for 40 tokens" in caplog.text) == (allowed == "0")


@pytest.mark.parametrize("name", ["gemma4", "jet-nemotron"])
def test_what_a_request_cancelled_in_mid_round_leaves_is_as_good_as_a_cold_run(tiny, name):
    checkpoint, prompt = tiny(name), random_ids(330)
    options = {"max_total_tokens": 4096, "max_running_requests": 2, "chunked_prefill_size": 128}
    engine = OpenEngine(checkpoint.folder, **options, **drafted_by(blurred(checkpoint), TREE))
    engine.submit(prompt, greedy(300))
    [sequence] = engine.core.scheduler.waiting
    while len(sequence.tokens) < 380:
        engine.core.step()
    engine.core.scheduler.abort([sequence.request.key])
    engine.core.drain()
    again = [*sequence.tokens, 9]
    result = engine.generate(again, greedy(20), return_logprob=True)
    checkpoint.assert_greedy(again, result)
    assert result["meta_info"]["cached_tokens"] >= (320 if name == "jet-nemotron" else 368) and counts(result)[2] > 0


@pytest.mark.parametrize(
    ("target", "drafter"), [("llama", "gemma4"), ("llama", "jet-nemotron"), ("gemma4", "qwen3.5"), ("qwen3.5", None)]
)
def test_a_shared_beginning_is_a_hit_by_the_third_request_whatever_state_the_drafter_has(tiny, target, drafter):
    options = {"max_total_tokens": 4096, "max_running_requests": 2, "chunked_prefill_size": 100}
    if drafter:
        options |= drafted_by(tiny(drafter).folder)
    else:
        options |= NEXTN | {"model_path": PlainPrediction(tiny(target), target).folder}
    engine, shared = OpenEngine(tiny(target).folder, **options), random_ids(400)
    prompts = [shared + random_ids(60, seed) for seed in (1, 2, 3)]
    results = [engine.generate(prompt, greedy(4)) for prompt in prompts]
    tiny(target).assert_greedy(prompts[-1], results[-1])
    assert meta(results, "cached_tokens")[-1] == 400 and counts(results[-1])[1] > 0


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5"])
def test_only_committed_tokens_enter_the_tree(tiny, name):
    """One request is cancelled with a round under way. The other stops inside a round that reaches a page's end."""
    options = {"max_running_requests": 2, "chunked_prefill_size": 128, **drafted_by(tiny(name).folder)}
    engine, prompts = OpenEngine(tiny(name).folder, **options), [random_ids(14), random_ids(29, 1)]
    engine.submit(prompts[0], noise(99))
    [cancelled] = engine.core.scheduler.waiting
    while len(cancelled.tokens) < 30:
        engine.core.step()
    assert len(cancelled.tokens) == 30 and engine.core.scheduler.running[0].bound == 34
    engine.core.scheduler.abort([cancelled.request.key])
    engine.core.drain()
    output = engine.generate([1], noise(21))["output_ids"]
    stopped = engine.generate(prompts[1], noise(21, stop_token_ids=[output[1]]))
    assert stopped["output_ids"] == output[:2] and counts(stopped)[:2] == (1, 4)
    for text in (prompt + output for prompt in prompts):
        assert engine.cache.match("", text, len(text)).departure == 16
