"""Any body gets an answer, or a refusal in its protocol's shape."""

import json
from contextlib import suppress
from itertools import chain

import pytest
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import response_schema_conformance

from plait.engine.link import ThreadLink
from plait.protocol.errors import RequestError
from plait.server import http
from plait.server.app import TRANSLATIONS
from tests.server.harness import PATIENCE, serving
from tests.support.checkpoints import speaking
from tests.support.dialects import SAMPLES, TOOLS
from tests.support.fuzzing import fuzzed, spoiled, values, words

HALF = "\ud83d"  # of a surrogate pair
ODD = [True, -1, 0, 1.5, 2**70, float("nan"), float("inf"), "", "x", HALF, [], [None], [[]], [HALF], {}, {HALF: HALF}]
SCHEMA, NOW = {"type": "object", "properties": {"a": {"enum": [1]}}}, {"name": "now"}
TEXT = [{"type": "text", "text": "a"}]
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "logit_bias": {"5": 1}, "n": 2}
SAMPLING |= {"max_tokens": 3, "min_tokens": 1, "stop": ["a"], "stop_regex": ["b+"], "stop_token_ids": [5]}
SAMPLING |= {"ignore_eos": True, "frequency_penalty": 1, "repetition_penalty": 1.1, "thinking_budget": 1}
CALL = {"rid": "a", "priority": 1, "cache_salt": "a"}
CHOICES = SAMPLING | CALL | {"stream_options": {"include_usage": True}, "return_token_ids": True, "prompt_logprobs": 1}
CHAT = [
    {"role": "developer", "content": TEXT},
    {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": NOW | {"arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
]
ITEMS = [
    {"role": "user", "content": TEXT},
    {"type": "reasoning", "summary": TEXT},
    {"type": "function_call", "call_id": "1", "arguments": "{}", **NOW},
    {"type": "custom_tool_call", "call_id": "2", "input": "a", **NOW},
    {"type": "function_call_output", "call_id": "1", "output": TEXT},
]
TURNS = [
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "input": {}, **NOW}],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT, "is_error": True}, *TEXT],
    },
]
ANTHROPIC = {"messages": TURNS, "system": TEXT, "tools": [NOW | {"input_schema": SCHEMA}], "max_tokens": 3}
ANTHROPIC |= {"tool_choice": {"type": "tool", **NOW}, "thinking": {"type": "enabled", "budget_tokens": 1}}
ANTHROPIC |= {
    "stop_sequences": ["a"],
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", **NOW}]}
RESPONSE = {"input": ITEMS, "instructions": "a", "tools": ALLOWED["tools"], "tool_choice": ALLOWED, "temperature": 1}
RESPONSE |= {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "low"}}
RESPONSE |= {"metadata": {"a": "b"}, "include": ["a"], "max_output_tokens": 3}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "token_ids_logprob": [1]}
BODIES = [
    ("/v1/chat/completions", CHOICES | {"messages": CHAT, "logprobs": True, "top_logprobs": 1}),
    (
        "/v1/chat/completions",
        {
            "messages": CHAT,
            "max_tokens": 3,
            "tools": TOOLS[1:],
            "tool_choice": TOOLS[1],
            "chat_template_kwargs": {"a": 1},
            "reasoning_effort": "low",
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        },
    ),
    ("/v1/completions", CHOICES | {"prompt": ["a", "é"], "echo": True, "logprobs": 1}),
    ("/v1/completions", {"prompt": [[1, 2]], "echo": True, "max_tokens": 3, "structured_outputs": {"choice": ["a"]}}),
    ("/v1/responses", RESPONSE),
    ("/v1/messages", ANTHROPIC),
    ("/v1/messages/count_tokens", ANTHROPIC),
    ("/v1/embeddings", CALL | {"input": ["a"], "encoding_format": "base64", "truncate": True}),
    ("/generate", CALL | SCORED | {"text": ["a"], "sampling_params": [SAMPLING | {"regex": "a+"}]}),
    ("/generate", {"input_ids": [1], "input_embeds": [[0.5] * 72], "sampling_params": {"max_new_tokens": 1}}),
    ("/encode", CALL | {"text": [["a", "b"]]}),
    ("/v1/score", {"query": [1], "items": [[2]], "label_token_ids": [1], "apply_softmax": True}),
    ("/tokenize", {"messages": CHAT, "tools": TOOLS[1:]}),
    ("/tokenize", {"prompt": ["a"], "add_special_tokens": False}),
    ("/detokenize", {"tokens": [[1, 2]], "skip_special_tokens": False}),
]


@pytest.fixture(scope="module")
def served(tiny):
    """Its context is short, since a request may ask to fill it."""
    folder = speaking(tiny(), SAMPLES["hermes"].tokenizer(), "hermes")
    with serving(
        ThreadLink(),
        model_path=folder,
        context_length=512,
        max_total_tokens=4096,
        max_queued_requests=1,
        max_running_requests=4,
    ) as both:
        yield both


@pytest.fixture(scope="module")
def described(served):
    return served[1].http.get("/openapi.json").json()


def answered(caller, route, body):
    response = caller.http.post(route, content=json.dumps(body))
    if response.status_code == 200:
        assert "The server failed" not in response.text
        return True
    assert response.status_code == 400, (route, body, response.text)
    error = response.json()["error"]
    assert error.keys() == {"type", "message", *(() if "/messages" in route else ("param", "code"))}
    assert "\n" not in error["message"] and len(error["message"]) < 1000, (route, body, error)
    return False


@pytest.mark.parametrize(("route", "body"), BODIES)
def test_a_full_body_is_served_and_an_odd_value_in_any_field_is_checked(served, route, body):
    assert answered(served[1], route, body)
    for name in body:
        for odd in ODD:
            with suppress(RequestError):  # most are refused, which needs no round trip
                TRANSLATIONS[route](served[0].intake, body | {name: odd}, "tiny")
                answered(served[1], route, body | {name: odd})


@fuzzed(80)
@given(
    st.sampled_from(BODIES),
    st.lists(st.sampled_from(ODD) | values, min_size=1, max_size=2),
    st.randoms(use_true_random=True),
)
def test_a_spoiled_body_is_served_or_refused(served, example, odds, rng):
    route, body = example
    body = body | {"stream": rng.random() < 0.5} if route != "/encode" else body
    for odd in odds:
        body = spoiled(rng, body, odd)
    answered(served[1], route, body)


def test_the_descriptions_examples_are_served(served, described):
    for route in TRANSLATIONS:
        example = described["paths"][route]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert answered(served[1], route, example) == ("rerank" not in route)  # which needs another kind of model


def test_requests_that_schemathesis_makes_from_the_description(served, described):
    schema = schemathesis.openapi.from_dict(described)
    operations = [schema[path][method] for path, methods in described["paths"].items() for method in methods]
    cases = [own.as_strategy(generation_mode=mode) for own in operations for mode in schemathesis.GenerationMode]

    @fuzzed(40)
    @given(st.one_of(cases))
    def check(case):
        response = case.call(base_url=served[1].url, timeout=PATIENCE, proxies={"http": ""})
        assert response.status_code < 500 and "The server failed" not in response.text, (case.path, case.body)
        if response.status_code != 200:
            case.validate_response(response, checks=[response_schema_conformance])

    check()


def extent(value):
    """Its depth, and its strings, lists and objects."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    inner = [extent(own) for own in (chain(*value.items()) if isinstance(value, dict) else value)]
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(count for _, count in inner)


@fuzzed(40)
@given(st.dictionaries(words, values), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_a_bodys_extent_is_judged_exactly(body, encoding, escaped):
    data = bytearray(json.dumps(body, ensure_ascii=escaped, indent=1).replace("\n", "\r\n"), encoding)
    for name, own in zip(("MAX_NESTING", "MAX_COMPOUNDS"), extent(body), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(http, name, own)
            assert http.parse_body(data) == body
            patch.setattr(http, name, own - 1)
            with pytest.raises(RequestError, match="more than"):
                http.parse_body(data)


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [("[]", http.MAX_COMPOUNDS, "500,000 strings"), ("1", http.MAX_VALUES, "5,000,000 values")],
)
def test_a_body_of_too_many_values_is_never_parsed(monkeypatch, item, count, limit):
    monkeypatch.delattr(http.json, "loads")
    with pytest.raises(RequestError, match=limit):
        http.parse_body(bytearray(f'{{"a": [{f"{item}," * count}0]}}', "ascii"))
