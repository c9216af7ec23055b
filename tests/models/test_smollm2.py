"""Real weights, in float32, against transformers."""

import inspect
import textwrap

import pytest
import torch
import transformers

import plait
from tests.models.test_quantized import scores
from tests.support.checkpoints import SMOL, Oracle, greedy
from tests.support.cores import OpenEngine, meta

pytestmark = pytest.mark.hub

TEXTS = ["The three primary colours are", "def fibonacci(n):\n", "Il était une fois, 从前有座山"]
STORY = " ".join(f"On day {day} the keeper counted {day * 7} ships." for day in range(1, 28))


@pytest.fixture(scope="module")
def oracle():
    return Oracle(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def check(oracle, tokenizer):
    def run(engine, texts, tokens):
        results = engine.generate(texts, greedy(tokens), return_logprob=True)
        for text, result in zip(texts, results, strict=True):
            oracle.assert_greedy(tokenizer.encode(text), result)
            assert result["text"] == tokenizer.decode(result["output_ids"], skip_special_tokens=True)
        return results

    return run


def test_alone_batched_and_in_chat(check, oracle, tokenizer):
    with plait.Engine(model_path=SMOL, dtype="float32", max_total_tokens=2048) as engine:
        check(engine, TEXTS[:1], 8)
        check(engine, TEXTS, 16)
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        result = engine.chat(messages, {"temperature": 0})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = oracle.model.generate(**prompt, do_sample=False, max_new_tokens=128)[0, prompt["input_ids"].shape[1] :]
    assert result["output_ids"] == expected.tolist()
    assert "Paris" in result["text"] and result["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}


def test_chunked_on_a_cache_hit_and_under_preemption(check):
    with plait.Engine(model_path=SMOL, dtype="float32", max_total_tokens=512, chunked_prefill_size=64) as engine:
        assert meta(check(engine, [STORY], 4), "cached_tokens") == [0]
        assert meta(check(engine, [STORY + " The next day"], 8), "cached_tokens")[0] >= 320
    with plait.Engine(model_path=SMOL, dtype="float32", max_total_tokens=112, chunked_prefill_size=16) as engine:
        crowd = [f"{number}. {TEXTS[number % 2]}" for number in range(4)]
        assert sum(meta(check(engine, crowd, 14), "num_retractions")) > 0


@pytest.mark.long
def test_fp8_weights_and_an_fp8_cache_change_the_perplexity_little(oracle, tokenizer):
    ids = tokenizer.encode(inspect.getsource(textwrap))[:512]
    exact = oracle.logprobs(ids)[range(511), ids[1:]]
    own = scores(OpenEngine(SMOL, dtype="bfloat16", quantization="fp8", kv_cache_dtype="fp8"), ids)
    assert (exact - own).mean().exp() < 1.05 and (exact - own).abs().mean() > 0.02


def test_lookup_repeats_a_verse_in_few_rounds(check):
    verse = "The keeper climbs the stair at dusk, trims the wick, winds the clock, and writes the weather in his book."
    options = {"speculative_algorithm": "NGRAM", "speculative_num_steps": 5}
    with plait.Engine(model_path=SMOL, dtype="float32", max_total_tokens=512, **options) as engine:
        [result] = check(engine, [f"{verse}\n{verse}\n{verse[:20]}"], 24)
    assert result["meta_info"]["spec_accept_length"] > 3
