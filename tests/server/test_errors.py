"""Bad requests. The server's fixture also checks that none of them leaves anything in the log."""

import json
import select
import socket
from pathlib import Path

import openai
import pytest
from anthropic.types import ErrorResponse
from openai.types import ErrorObject

import plait
from plait.server.http import MAX_BODY_BYTES, MAX_NESTING
from plait.server.openai.fields import UNSUPPORTED

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "hi", "max_tokens": 1},
    GENERATE: {"text": "hi", "sampling_params": {"max_new_tokens": 1}},
}
ALL = GOOD | {RESPONSES: {"input": "hi", "max_output_tokens": 1}, MESSAGES: GOOD[CHAT]}
HALF = "\ud83d"  # of a surrogate pair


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


@pytest.mark.parametrize("route", [*GOOD, RESPONSES])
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
        (GENERATE, {"sampling_params": {"regex": "a{"}}, "regex"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "json_schema.schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "both regex and response_format"),
        (CHAT, {"guided_json": {"type": "thing"}}, "thing"),
        (CHAT, {"structured_outputs": {"json": {}, "whitespace_pattern": " "}}, "whitespace_pattern"),
        (CHAT, {"tool_choice": "required"}, "tools"),
        (CHAT, {"thinking_budget": 0}, "thinking budget"),
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "tools is not supported"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "Only text"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"max_output_tokens": 2000}, "maximum context length is 1024 tokens"),
    ],
)
def test_refusals_come_before_any_stream(server, route, fields, words):
    for stream in (False, True):
        assert words in refusal(server.send(route, **ALL[route] | {"stream": stream} | fields))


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
    for name, value in [("best_of", 2), ("truncate_prompt_tokens", 0), *((name, "x") for name in UNSUPPORTED)]:
        assert refusal(server.send(route, **GOOD[route], **{name: value})).startswith(f"{name} is not supported")


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_fields_that_ask_for_nothing_change_nothing(server, route):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "regex": "", "best_of": 1}
    idle |= {"use_beam_search": False, "stop": None, "n": None, "stream": None, "user": "me", "never_heard_of": 1}
    plain = GOOD[route] | {"seed": 3, "max_tokens": 8}
    assert server.post(route, **plain, **idle, top_k=2**70)["choices"] == server.post(route, **plain)["choices"]


def test_nesting_past_the_limit(server):
    def nested(levels):
        return server.http.post(COMPLETIONS, content=f'{{"prompt": "[[", "x": {"[" * levels}{"]" * levels}}}')

    assert nested(MAX_NESTING - 1).status_code == 200 and "64 levels" in refusal(nested(MAX_NESTING))


def test_a_body_that_announces_too_much_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**40}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_url_in_a_request_is_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/a"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        document = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": url}}]}]
        for route, fields in [
            (CHAT, {"messages": image}),
            (CHAT, {"guided_json": {"$ref": url}}),
            (MESSAGES, {"messages": document}),
            (GENERATE, {"image_data": url}),
        ]:
            assert server.send(route, **ALL[route] | fields).status_code == 400
        assert not select.select([listening], [], [], 0)[0]


def test_errors_of_messages_have_anthropics_shape(server):
    for fields, words in [({"max_tokens": None}, "max_tokens"), ({"max_tokens": 2000}, "maximum context length is")]:
        body = server.send(MESSAGES, **ALL[MESSAGES] | fields).json()
        assert ErrorResponse.model_validate(body).error.type == "invalid_request_error" and words in str(body)
    assert server.http.post(f"{MESSAGES}/batches").json()["error"]["type"] == "not_found_error"


def test_the_calls_for_trainers_are_refused_by_name(server, engine):
    for name in ("update_weights_from_disk", "update_weights_from_tensor", "release_memory_occupation"):
        assert f"{name} is not supported" in refusal(server.send(f"/{name}"))
        with pytest.raises(plait.RequestError, match=f"{name} is not supported"):
            getattr(engine, name)("anything")


def test_unknown_routes_and_methods(server):
    assert "GET '/a\\r\\nb'" in refusal(server.http.get("/a%0D%0Ab"), 404)
    assert all("Not Found" in refusal(server.http.post(CHAT + end), 404) for end in ("/", "%0A"))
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
