"""`Engine.generate` and `Engine.chat`: the forms that they take and the results that they give."""

import asyncio
import io
import shutil
import sys
from array import array

import numpy as np
import pytest
import torch

import plait
from tests.support.checkpoints import BOS, greedy, random_ids
from tests.support.cores import meta

TEXTS = ["One", "Two and two", "三"]
HELLO = [{"role": "user", "content": "Hello"}]
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [7]}
LOGPROB_KEYS = [f"{side}_{kind}_logprobs" for side in ("input", "output") for kind in ("token", "top", "token_ids")]


def prompt_of(result):
    return [token for _, token, _ in result["meta_info"]["input_token_logprobs"]]


def ids_of(results):
    return [result["output_ids"] for result in results]


def test_one_prompt_gives_one_result(engine, tiny):
    result, prompt = engine.generate("Hello", greedy(9), rid="mine"), tiny().tokenizer.encode("Hello")
    tiny().assert_greedy(prompt, result)
    assert result["meta_info"].pop("e2e_latency") > 0
    assert result == {
        "text": tiny().tokenizer.decode(result["output_ids"], skip_special_tokens=True),
        "output_ids": result["output_ids"],
        "meta_info": {
            "id": "mine",
            "finish_reason": {"type": "length", "length": 9},
            "prompt_tokens": 6,
            "completion_tokens": 9,
            "cached_tokens": 0,
            "reasoning_tokens": 0,
            "num_retractions": 0,
            "weight_version": "default",
        },
    }


def test_a_list_gives_a_list_in_order_with_parameters_for_each(engine, tiny):
    results = engine.generate(TEXTS, [greedy(9), greedy(2), greedy(5)])
    for text, result in zip(TEXTS, results, strict=True):
        tiny().assert_greedy(tiny().tokenizer.encode(text), result)
    assert meta(results, "completion_tokens") == [9, 2, 5] and len(set(meta(results, "id"))) == 3
    assert ids_of(engine.generate(TEXTS[:1], greedy(9))) == ids_of(results[:1])
    assert engine.generate([]) == []


def test_samples_of_a_prompt_stand_together_in_a_flat_list(engine):
    results = engine.generate(TEXTS[:2], greedy(2, n=2), rid="r")
    assert meta(results, "prompt_tokens") == [4, 4, 12, 12]
    assert meta(results, "id") == ["r_0_0", "r_0_1", "r_1_0", "r_1_1"]
    assert meta(engine.generate("One", greedy(2, n=2), rid="r"), "id") == ["r_0", "r_1"]


def test_the_limit_is_128_tokens_and_none_means_the_end_of_the_context(engine):
    params = [{"ignore_eos": True, "temperature": None}, greedy(None), greedy(0)]
    results = engine.generate(input_ids=[[5], random_ids(1020), [5]], sampling_params=params)
    assert meta(results, "finish_reason") == [{"type": "length", "length": length} for length in (128, 4, 0)]


def test_vllms_names_are_taken(engine):
    ours = {"max_new_tokens": 7, "min_new_tokens": 7, "sampling_seed": 3, "top_k": -1, "regex": ""}
    theirs = {"max_tokens": 7, "max_new_tokens": None, "min_tokens": 7, "seed": 3, "top_k": 0}
    first, second = ids_of(engine.generate(["One"] * 2, [ours, theirs]))
    assert first == second and len(first) == 7


@pytest.mark.parametrize("form", [np.array, torch.tensor, tuple, lambda ids: list(np.array(ids)), lambda ids: ids])
def test_arrays_tensors_and_ranges_count_as_lists(engine, tiny, form):
    prompt = range(5, 12)
    tiny().assert_greedy(list(prompt), engine.generate(input_ids=form(prompt), sampling_params=greedy(3)))
    results = engine.generate(input_ids=form([prompt, prompt]), sampling_params=greedy(3))
    assert len(results) == 2
    tiny().assert_greedy(list(prompt), results[1])


def test_numpys_numbers_and_strings_count_as_plain_ones(engine):
    params = {"max_new_tokens": np.int64(2), "temperature": np.float32(0), "logit_bias": {np.int64(9): np.float32(99)}}
    results = engine.generate(np.array(TEXTS), params, return_logprob=np.True_, token_ids_logprob=np.array([1, 2, 3]))
    assert ids_of(results) == [[9, 9]] * 3
    assert [token for _, token, _ in results[0]["meta_info"]["output_token_ids_logprobs"][0]] == [1, 2, 3]


@pytest.mark.parametrize(
    "batch",
    [
        torch.tensor([[5, 6], [7, 8]]),
        [array("i", [5, 6]), np.array([7, 8])],
        np.array([[5, 6], range(7, 9), 0], object)[:2],
    ],
)
def test_a_batch_of_ids_may_be_any_kind_of_array(engine, batch):
    expected = engine.generate(input_ids=[[5, 6], [7, 8]], sampling_params=greedy(2))
    assert ids_of(engine.generate(input_ids=batch, sampling_params=greedy(2))) == ids_of(expected)
    with pytest.raises(plait.RequestError, match="maximum context length"):
        engine.generate(input_ids=range(10**30))


def test_logprobs_of_the_prompt_and_the_output(engine, tiny):
    options = {**SCORED, "logprob_start_len": 2, "return_text_in_logprobs": True}
    result, tokenizer = engine.generate("Hello", greedy(3), **options), tiny().tokenizer
    info, ids = result["meta_info"], tokenizer.encode("Hello") + result["output_ids"]
    expected = tiny().logprobs(ids)

    def triple(position, token):
        return pytest.approx(expected[position - 1, token].item(), abs=1e-3), token, tokenizer.decode([token])

    for side, positions, first in (("input", range(3, 6), [None]), ("output", range(6, 9), [])):
        own = [(None, ids[2], "e")] * len(first) + [triple(at, ids[at]) for at in positions]
        top = [[triple(at, token) for token in expected[at - 1].topk(2).indices.tolist()] for at in positions]
        assert info[f"{side}_token_logprobs"] == own and info[f"{side}_top_logprobs"] == first + top
        assert info[f"{side}_token_ids_logprobs"] == first + [[triple(at, 7)] for at in positions]


def test_a_long_prompt_is_scored_in_full_although_it_is_cached(engine, tiny):
    prompt = random_ids(600, seed=4)
    expected = tiny().logprobs(prompt)[range(599), prompt[1:]].tolist()
    for _ in range(2):
        scored = engine.generate(None, greedy(1), prompt, **SCORED)["meta_info"]["input_token_logprobs"]
        assert [value for value, _, _ in scored[1:]] == pytest.approx(expected, abs=1e-3)
    assert engine.generate(None, greedy(1), prompt)["meta_info"]["cached_tokens"] == 592


def test_a_seed_gives_the_same_samples_through_every_call(engine):
    params = greedy(8, temperature=1, seed=5, n=2)
    results = engine.chat(HELLO, params, **SCORED)
    prompt, expected = prompt_of(results[0]), ids_of(results)
    streamed = {chunk["index"]: chunk for chunk in engine.generate(None, params, prompt, stream=True)}
    assert ids_of([streamed[0], streamed[1]]) == expected and expected[0] != expected[1]
    assert ids_of(asyncio.run(engine.async_generate(None, params, prompt))) == expected


def test_the_prompt_is_not_scored_unless_asked_for(engine):
    info = engine.generate("Hello", greedy(2), return_logprob=True)["meta_info"]
    assert {key for key in info if "logprobs" in key} == {"input_token_logprobs", "output_token_logprobs"}
    assert info["input_token_logprobs"] == [] and [text for _, _, text in info["output_token_logprobs"]] == [None] * 2


def test_a_stream_is_cumulative_and_ends_with_the_whole_result(engine):
    whole = engine.generate("Hello", greedy(9), rid="r", **SCORED)
    chunks = list(engine.generate("Hello", greedy(9), rid="r", stream=True, **SCORED))
    assert ids_of(chunks) == [whole["output_ids"][:count] for count in range(1, 10)]
    assert all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    assert [len(entries) for entries in meta(chunks, "output_top_logprobs")] == list(range(1, 10))
    assert meta(chunks[:-1], "finish_reason") == [None] * 8 and "e2e_latency" not in chunks[0]["meta_info"]
    whole["meta_info"]["e2e_latency"] = chunks[-1]["meta_info"]["e2e_latency"]
    assert chunks[-1] == whole


def test_an_incremental_stream_of_a_batch_joins_to_the_whole_results(tiny):
    with plait.Engine(
        tiny().folder, dtype="float32", max_total_tokens=512, incremental_streaming_output=True
    ) as engine:
        wholes = engine.generate(TEXTS, greedy(9), **SCORED)
        chunks = list(engine.generate(TEXTS, greedy(9), stream=True, **SCORED))
    for index, whole in enumerate(wholes):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert ids_of(own) == [[token] for token in whole["output_ids"]]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        assert meta(own, "completion_tokens") == list(range(1, 10))
        for key in LOGPROB_KEYS:
            assert [entry for entries in meta(own, key) for entry in entries] == whole["meta_info"][key]


def test_text_and_chat_get_one_bos_and_ids_are_left_alone(engine):
    results = [*engine.generate(["Hi", "<s>Hi"], greedy(0), **SCORED), engine.chat(HELLO, greedy(0), **SCORED)]
    assert [(prompt_of(result)[0], prompt_of(result).count(BOS)) for result in results] == [(BOS, 1)] * 3
    prompts = [[5, 6], [BOS, BOS, 5]]
    assert list(map(prompt_of, engine.generate(None, greedy(0), prompts, **SCORED))) == prompts


def test_chat_takes_one_conversation_or_many_and_streams(engine, tiny):
    longer = [{"role": "system", "content": "Be brief."}, *HELLO]
    results = engine.chat([HELLO, longer], greedy(5), chat_template_kwargs={"opening": "So"}, **SCORED)
    for messages, result in zip([HELLO, longer], results, strict=True):
        prompt = tiny().tokenizer.apply_chat_template(messages, add_generation_prompt=True, opening="So")
        assert prompt_of(result) == prompt["input_ids"]
        tiny().assert_greedy(prompt["input_ids"], result)
    chunks = list(engine.chat(HELLO, greedy(5), stream=True))
    assert len(chunks) == 5 and chunks[-1]["output_ids"] == engine.chat(HELLO, greedy(5))["output_ids"]


def test_only_chat_takes_the_models_sampling_defaults(tiny, tmp_path):
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    params = greedy(12, temperature=None, seed=1)
    with plait.Engine(folder, dtype="float32", max_total_tokens=512) as engine:
        result = engine.chat(HELLO, params, **SCORED)
        tiny().assert_greedy(prompt_of(result), result)
        sampled = engine.generate(input_ids=prompt_of(result), sampling_params=params)["output_ids"]
        assert engine.chat(HELLO, {**params, "top_k": -1})["output_ids"] == sampled != result["output_ids"]


@pytest.mark.parametrize(("terminal", "prompts", "shown"), [(True, 3, True), (True, 1, False), (False, 3, False)])
def test_a_batch_shows_its_progress_on_a_terminal_only(engine, monkeypatch, terminal, prompts, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    assert len(engine.generate(TEXTS[:prompts], greedy(2))) == prompts
    assert "3/3" in screen.getvalue() if shown else screen.getvalue() == ""


@pytest.mark.parametrize("spaces", [True, False])
def test_special_tokens_are_spaced_as_transformers_spaces_them(tiny, engine, spaces):
    flags = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    result = engine.generate(input_ids=[5], sampling_params=greedy(3, logit_bias={BOS: 100}, **flags))
    assert result["text"] == tiny().tokenizer.decode([BOS] * 3, **flags)
