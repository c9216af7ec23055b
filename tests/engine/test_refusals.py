"""Bad requests get one sentence, and other requests never notice."""

from itertools import count

import numpy as np
import pytest
import torch

from plait import RequestError
from plait.engine.calls import generate_call
from plait.engine.intake import Intake
from plait.engine.quota import SERVER_QUOTA
from plait.engine.scoring import score_call
from tests.support.checkpoints import VOCABULARY, greedy, random_ids

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def refuses(engine, tiny):
    """Checks a refusal in the middle of another request's stream."""
    neighbour = engine.generate(input_ids=[5, 6], sampling_params=greedy(4), stream=True)
    next(neighbour)

    def check(message, call, *arguments, **keywords):
        with pytest.raises(RequestError, match=message) as caught:
            call(*arguments, **keywords)
        assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
        tiny().assert_greedy([5, 6], list(neighbour)[-1])

    return check


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either a prompt of text or input_ids"),
        ({"prompt": "a", "input_ids": [5]}, "not both"),
        ({"prompt": b"a"}, "must be text, not b'a'"),
        ({"prompt": [5, 6]}, "token ids go in input_ids"),
        ({"prompt": ["a", None]}, "Prompt 1: A prompt must be text"),
        ({"prompt": "\ud83d"}, "surrogate pair"),
        ({"input_ids": []}, "has no tokens"),
        ({"input_ids": [[5], []], "stream": True}, "Prompt 1: The prompt has no tokens"),
        ({"input_ids": [5, VOCABULARY]}, "token id 300, outside the vocabulary; use ids from 0 to 299"),
        ({"input_ids": [-1]}, "token id -1, outside"),
        ({"input_ids": [2**70]}, "outside the vocabulary"),
        ({"input_ids": [5, None]}, "Expected `int`, got `null`"),
        ({"input_ids": [5.0]}, "Expected `int`, got `float`"),
        ({"input_ids": "5"}, "Expected `array`"),
        ({"input_ids": [5] * 1025}, r"maximum context length is 1024 tokens.*1025 in the prompt"),
        ({"input_ids": range(10**12)}, "maximum context length is 1024 tokens, but input_ids has 1000000000000"),
        ({"input_ids": np.broadcast_to(5, (2, 10**12))}, "Prompt 0: .*input_ids has 1000000000000"),
        ({"input_embeds": np.broadcast_to(0.0, (10**12, 72))}, "input_embeds has 1000000000000"),
        ({"input_ids": torch.ones(2, device="meta")}, "Expected `array`"),
        ({"prompt": "a", "stream": np.ones(2)}, "stream cannot be"),
        ({"prompt": "a", "sampling_params": {"stop_token_ids": range(10**12)}}, "stop_token_ids cannot be"),
        ({"input_ids": [5] * 897}, r"needs 1025 \(897 in the prompt and 128 for the output\)"),
        ({"input_ids": [5] * 1024, "sampling_params": greedy(None)}, "maximum context length is 1024"),
        ({"prompt": "word " * 100_000}, "maximum context length is 1024 tokens.*500000 characters"),
        ({"prompt": "a", "sampling_params": "greedy"}, "must be a dictionary"),
        ({"prompt": ["a"] * 3, "sampling_params": [{}, {}]}, "2 entries for 3 prompts"),
        ({"prompt": "a", "max_tokens": 5}, "put it inside sampling_params"),
        ({"prompt": "a", "return_logprobs": True}, "did you mean 'return_logprob'"),
        ({"prompt": "a", "return_logprob": "yes"}, "return_logprob cannot be 'yes'"),
        ({"prompt": "a", "cache_salt": "\ud83d"}, "cache_salt .*surrogate"),
        ({"prompt": "a", "return_logprob": True, "top_logprobs_num": 10**9}, "top_logprobs_num cannot be"),
        ({"prompt": "a", "return_logprob": True, "top_logprobs_num": 301}, "vocabulary has 300 tokens"),
        ({"prompt": "a", "return_logprob": True, "token_ids_logprob": [300]}, "token_ids_logprob holds the token id"),
        ({"prompt": "a", "return_logprob": True, "logprob_start_len": 3}, "the prompt has 2 tokens"),
    ],
)
def test_bad_arguments(engine, refuses, keywords, message):
    refuses(message, engine.generate, **keywords)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature cannot be -1"),
        ({"temperature": float("nan")}, "temperature cannot be nan"),
        ({"temperature": "0.5"}, "Expected `float`, got `str`"),
        ({"top_p": 0}, "top_p cannot be 0"),
        ({"top_k": -2}, "top_k cannot be -2"),
        ({"min_p": 1.5}, "min_p cannot be 1.5"),
        ({"presence_penalty": 3}, "presence_penalty cannot be 3"),
        ({"presence_penalty": 10**400}, "presence_penalty cannot be"),
        ({"repetition_penalty": 0}, "repetition_penalty cannot be 0"),
        ({"n": 0}, "n cannot be 0"),
        ({"seed": 2**63}, "seed cannot be"),
        ({"max_tokens": -1}, "max_tokens cannot be -1"),
        ({"max_tokens": 10**30}, "maximum context length"),
        ({"max_tokens": 5, "max_new_tokens": 6}, "two names with different values"),
        ({"max_tokens": 5, "min_tokens": 6}, "must not exceed"),
        ({"stop": [""]}, "stop cannot be"),
        ({"stop": ["x" * 10_000]}, "stop cannot be"),
        ({"stop_regex": "("}, "not a regular expression"),
        ({"stop_token_ids": [None]}, r"stop_token_ids cannot be \[None\]"),
        ({"stop_token_ids": [300]}, "stop_token_ids holds the token id 300"),
        ({"logit_bias": {"300": 1}}, "logit_bias holds the token id 300"),
        ({"logit_bias": {"word": 1}}, "logit_bias cannot be"),
        ({"logit_bias": {5: float("nan")}}, "NaN or infinity"),
    ],
)
def test_bad_sampling_params(engine, refuses, params, message):
    refuses(message, engine.generate, "a", params)


@pytest.mark.parametrize(
    ("messages", "keywords", "message"),
    [
        ("Hello", {}, "must be a list"),
        ([], {}, "at least one message"),
        ([{"content": "a"}], {}, "needs a role"),
        ([{"role": "user", "content": 5}], {}, "must be text or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "Only text is served"),
        ([{"role": "nobody", "content": "a"}], {}, "chat template refused these messages: no such role"),
        ([{"role": "user", "content": "a" * 100_000}], {}, "maximum context length is 1024"),
        (HELLO, {"tools": "f"}, "tools cannot be 'f'"),
        (HELLO, {"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_conversations(engine, refuses, messages, keywords, message):
    refuses(message, engine.chat, messages, **keywords)


def test_a_huge_top_k_means_every_token(engine):
    huge, off = engine.generate(["a"] * 2, [greedy(9, temperature=1, seed=1, top_k=k) for k in (10**30, -1)])
    assert huge["output_ids"] == off["output_ids"]


def test_a_request_that_just_fills_the_context_is_served(engine, tiny):
    prompt = random_ids(1022, seed=9)
    tiny().assert_greedy(prompt, engine.generate(input_ids=prompt, sampling_params=greedy(2)))


def test_arrays_and_nones_in_odd_places(engine):
    with pytest.raises(RequestError, match="json_schema cannot be"):
        engine.generate("Hello", {"json_schema": np.zeros(2)})
    expected = engine.chat(HELLO, greedy(2))["output_ids"]
    assert engine.chat([HELLO[0] | {"extra": np.zeros(2)}], greedy(2, custom_params=None))["output_ids"] == expected


@pytest.mark.parametrize(
    ("prompts", "params", "words", "made"),
    [
        (16_385, {}, "16,384 samples", 0),
        (9000, {"stop_token_ids": [5] * 100_000}, "4,000,000 entries", 41),
        (9000, {"logit_bias": dict.fromkeys(range(300), 1), "n": 1024}, "4,000,000 entries", 14 * 1024),
    ],
)
def test_a_server_refuses_a_call_as_soon_as_it_is_past_its_quota(engine, prompts, params, words, made):
    own, keys = engine._frontend.intake, count()
    intake = Intake(own.config, own.spec, own.limits, None, keys, SERVER_QUOTA)
    with pytest.raises(RequestError, match=words):
        generate_call(intake, None, [[5]] * prompts, params, {}, stream=False)
    assert next(keys) == made


@pytest.mark.parametrize(
    ("query", "item", "words"), [("a" * 4000, "b", "32,000,000 characters in pairs"), ([5] * 2000, [6], "16,000,000")]
)
def test_a_server_refuses_a_query_before_it_is_copied_for_each_item(engine, query, item, words):
    own, keys = engine._frontend.intake, count()
    intake = Intake(own.config, own.spec, own.limits, None, keys, SERVER_QUOTA)
    with pytest.raises(RequestError, match=words):
        score_call(intake, query, [item] * 9000, [5], False, False, {})
    assert next(keys) == 0
