"""Bad requests. The server's fixture also checks that none of them leaves anything in the log."""

import json
from pathlib import Path

import openai
import pytest
from openai.types import ErrorObject

from plait.server.http import MAX_BODY_BYTES
from plait.server.openai.fields import UNSUPPORTED

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "hi", "max_tokens": 1},
    GENERATE: {"text": "hi", "sampling_params": {"max_new_tokens": 1}},
}
HALF = "\ud83d"  # of a surrogate pair
ODD = [True, -1, 0, 1.5, 2**70, float("nan"), float("inf"), "", "x", HALF, [], [None], [[]], [HALF], {}, {HALF: HALF}]
SAMPLING = ["n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "max_tokens", "min_tokens", "stop"]
SAMPLING += ["stop_regex", "stop_token_ids", "ignore_eos", "frequency_penalty", "repetition_penalty"]
SHARED = ["stream", "rid", "priority", "cache_salt"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert ErrorObject.model_validate(error).type == "invalid_request_error"
    assert "\n" not in error["message"] and len(error["message"]) < 700
    return error["message"]


def send_sampling(server, route, fields):
    if route == GENERATE:
        return server.send(route, text="hi", sampling_params={"max_tokens": 1, **fields})
    return server.send(route, **GOOD[route] | fields)


@pytest.mark.parametrize("route", GOOD)
def test_bodies_that_are_not_json_objects(server, route):
    for body in (b"", b"{", b"[]", b"null", b'{"a": "\xff"}', b"[" * 100_000, b'{"n": ' + b"9" * 5000 + b"}"):
        assert "JSON" in refusal(server.http.post(route, content=body))


def test_a_body_that_is_too_large(server):
    assert "32 MiB" in refusal(server.http.post(COMPLETIONS, content=b" " * (MAX_BODY_BYTES + (1 << 20))))
    assert server.post(COMPLETIONS, **GOOD[COMPLETIONS])["choices"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_not_part_of_the_body(server, encoding):
    body = json.dumps({"prompt": "é中", "echo": True, "max_tokens": 0}, ensure_ascii=False).encode(encoding)
    assert server.http.post(COMPLETIONS, content=body).json()["choices"][0]["text"] == "é中"


@pytest.mark.parametrize("route", GOOD)
def test_bad_sampling_fields_are_named(server, route):
    for name, value in [
        *[("temperature", value) for value in ("hot", -1, float("nan"))],
        *[("max_tokens", value) for value in ("9", -1, 1.5, True)],
        *[("stop_token_ids", value) for value in ([None], [300], [-1])],
        *[("logit_bias", value) for value in ({"300": 1}, {"x": 1}, {"1": float("nan")})],
        *[("n", 0), ("n", 1025), ("top_p", 0), ("seed", 2**63), ("stop", [1]), ("stop_regex", "(")],
    ]:
        assert name in refusal(send_sampling(server, route, {name: value}))


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "no tokens"),
        (COMPLETIONS, {"prompt": [[1], [300]]}, "Prompt 1: The prompt holds the token id 300"),
        (COMPLETIONS, {"prompt": [-1]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": ["a", [1]]}, "must be text"),
        (COMPLETIONS, {"prompt": HALF}, "surrogate"),
        (COMPLETIONS, {"logprobs": 10**6}, "logprobs"),
        (COMPLETIONS, {"top_logprobs": 2}, "top_logprobs"),
        (COMPLETIONS, {"add_special_tokens": False}, "add_special_tokens"),
        (COMPLETIONS, {"stream": "yes"}, "stream"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [[{"role": "user", "content": "hi"}]]}, "messages"),
        (CHAT, {"messages": [{"content": "hi"}]}, "role"),
        (CHAT, {"messages": [{"role": "nobody", "content": "hi"}]}, "no such role"),
        (CHAT, {"messages": [{"role": "user", "content": HALF}]}, "surrogate"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        (CHAT, {"echo": True}, "echo"),
        (GENERATE, {"text": None}, "input_ids"),
        (GENERATE, {"input_ids": [1]}, "not both"),
        (GENERATE, {"text": None, "input_ids": [2**70]}, "outside the vocabulary"),
        (GENERATE, {"image_data": "x"}, "image_data"),
        (GENERATE, {"sampling_params": {"temprature": 1}}, "did you mean 'temperature'"),
        (GENERATE, {"sampling_params": {"regex": "a+"}}, "regex"),
    ],
)
def test_refusals_come_before_any_stream(server, route, fields, words):
    for stream in (False, True):
        assert words in refusal(server.send(route, **GOOD[route] | {"stream": stream} | fields))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_too_long(server):
    for length, limit in ((1025, 0), (1000, 25)):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 1024 tokens") as caught:
            server.openai.completions.create(model="any", prompt=[1] * length, max_tokens=limit)
        assert caught.value.code == "context_length_exceeded"
        assert f"{length} in the prompt and {limit} for the output" in caught.value.message
    huge = server.send(CHAT, messages=[{"role": "user", "content": "x" * 2_000_000}])
    assert "maximum context length is 1024 tokens" in refusal(huge)
    assert server.post(COMPLETIONS, prompt=[1] * 1023, max_tokens=1)["usage"]["total_tokens"] == 1024


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_unsupported_fields_are_refused_by_name(server, route):
    real = [
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_object"}),
        *[("guided_json", {}), ("prompt_logprobs", 0), ("thinking_budget", 0), ("best_of", 2)],
    ]
    for name, value in [*real, *((name, "x") for name in UNSUPPORTED)]:
        assert refusal(server.send(route, **GOOD[route], **{name: value})).startswith(f"{name} is not supported")


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_fields_that_ask_for_nothing_change_nothing(server, route):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "regex": "", "best_of": 1}
    idle |= {"use_beam_search": False, "stop": None, "n": None, "stream": None, "user": "me", "never_heard_of": 1}
    plain = GOOD[route] | {"seed": 3, "max_tokens": 8}
    assert server.post(route, **plain, **idle, top_k=2**70)["choices"] == server.post(route, **plain)["choices"]


@pytest.mark.parametrize(
    ("route", "names"),
    [
        (COMPLETIONS, [*SAMPLING, *SHARED, "prompt", "echo", "logprobs", "stream_options", "model"]),
        (CHAT, ["messages", "logprobs", "top_logprobs", "chat_template_kwargs", "continue_final_message"]),
        (GENERATE, [*SHARED, "text", "input_ids", "return_logprob", "logprob_start_len", "token_ids_logprob", HALF]),
    ],
)
def test_any_value_in_any_field_is_served_or_refused(server, route, names):
    for name in names:
        for value in ODD:
            base = {"return_logprob": True} if route == GENERATE else {}
            response = server.send(route, **GOOD[route] | base | {name: value})
            assert response.status_code in (200, 400), (name, value)
    assert server.http.get("/health").status_code == 200


def test_unknown_routes_and_methods(server):
    assert "GET '/a\\r\\nb'" in refusal(server.http.get("/a%0D%0Ab"), 404)
    assert "Not Found" in refusal(server.http.post(f"{CHAT}/"), 404)
    response = server.http.get(CHAT)
    assert "Method Not Allowed" in refusal(response, 405) and response.headers["allow"] == "POST"


def test_the_manual_names_every_refused_field():
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    assert [name for name in UNSUPPORTED if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [[5]] * 20_000, "n": 1024}, "16,384 samples"),
        ({"prompt": [5] * 100, "n": 200, "echo": True, "logprobs": 200}, "3,000,000 log-probabilities"),
        ({"prompt": [5], "n": 200, "max_tokens": 100, "logprobs": 200}, "3,000,000 log-probabilities"),
    ],
)
def test_a_short_request_for_huge_results(server, fields, words):
    assert words in refusal(server.send(COMPLETIONS, **GOOD[COMPLETIONS] | fields))
