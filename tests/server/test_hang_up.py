"""Clients that leave. The server runs in this process, with its engine in a child, so that its load can be read."""

import json
import socket

import pytest

from plait.engine.process import ProcessLink
from plait.protocol.messages import Load
from tests.server.harness import ENDLESS, PATIENCE, eventually, serving
from tests.support.checkpoints import greedy, random_ids

ROUTES = ["/generate", "/v1/completions", "/v1/chat/completions"]


@pytest.fixture(scope="module")
def served(tiny):
    options = {"max_running_requests": 2, "chunked_prefill_size": 4, "incremental_streaming_output": True}
    with serving(ProcessLink(PATIENCE), model_path=tiny().folder, **options, **ENDLESS) as both:
        yield both


@pytest.fixture
def frontend(served):
    return served[0]


@pytest.fixture
def caller(served):
    return served[1]


def begin(caller, route, stream, prompt="hi", missing_bytes=0):
    """An open connection that has asked for two endless choices."""
    params = {"n": 2, "max_tokens": 100_000, "ignore_eos": True}
    fields = {
        "/generate": {"text": prompt, "sampling_params": params},
        "/v1/completions": {"prompt": prompt, **params},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": prompt}], **params},
        "/v1/responses": {"input": prompt, "ignore_eos": True},
        "/v1/messages": {"messages": [{"role": "user", "content": prompt}], "max_tokens": 100_000, "temperature": 0},
    }[route]
    body = json.dumps({**fields, "stream": stream})
    connection = socket.create_connection(("127.0.0.1", caller.http.base_url.port), PATIENCE)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + missing_bytes}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def await_load(frontend, running, waiting):
    eventually(lambda: (frontend.client.load.running, frontend.client.load.waiting) == (running, waiting))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
class TestLeaving:
    def test_while_queued_and_while_decoding(self, frontend, caller, route, stream):
        with begin(caller, route, stream):
            await_load(frontend, running=2, waiting=0)
            with begin(caller, route, stream):
                await_load(frontend, running=2, waiting=2)
            await_load(frontend, running=2, waiting=0)
            held = frontend.client.load.held_bytes
            eventually(lambda: frontend.client.load.held_bytes > held)  # the client that stayed is still served
        eventually(lambda: frontend.client.load == Load())

    def test_while_prefilling(self, frontend, caller, route, stream):
        with begin(caller, route, stream, prompt="x" * 300_000):
            await_load(frontend, running=1, waiting=1)
            assert frontend.client.load.held_bytes > 0
        eventually(lambda: frontend.client.load == Load())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_leaving_a_route_of_one_choice(frontend, caller, route, stream):
    aborted = frontend.streams.meter.endings["abort"]
    with begin(caller, route, stream, prompt="x" * 300_000):
        await_load(frontend, running=1, waiting=0)
    eventually(lambda: frontend.client.load == Load())
    assert frontend.streams.meter.endings["abort"] == aborted + 1


def test_answers_are_right_after_clients_have_left(frontend, caller, tiny, caplog):
    begin(caller, "/generate", stream=False, missing_bytes=10).close()
    for route in ROUTES:
        begin(caller, route, stream=True).close()
    prompt = random_ids(30)
    events = caller.events("/generate", input_ids=prompt, sampling_params=greedy(6))
    tokens = [token for event in events for token in event["output_ids"]]  # this server's streams are incremental
    tiny().assert_greedy(prompt, {"output_ids": tokens, "meta_info": {}})
    assert len(tokens) == 6
    eventually(lambda: frontend.client.load == Load())
    assert not caplog.records


def test_a_stop_string_frees_the_engine(frontend, caller):
    asked = {"prompt": "hi", "logit_bias": {"32": 100}, "stop": "AAA", "max_tokens": 100_000}
    assert caller.post("/v1/completions", **asked)["usage"]["completion_tokens"] == 3
    eventually(lambda: frontend.client.load == Load())


def test_a_fault_of_the_server_is_a_500_or_a_last_event(frontend, caller, monkeypatch):
    monkeypatch.setattr("plait.engine.reply.Reply.update", lambda *_: 1 / 0)
    asked = {"prompt": "hi", "max_tokens": 100_000, "ignore_eos": True}
    [event] = caller.events("/v1/completions", **asked)
    response = caller.send("/v1/completions", **asked | {"max_tokens": 1})
    assert (response.status_code, response.json()) == (500, event) and event["error"]["type"] == "server_error"
    eventually(lambda: frontend.client.load == Load())
