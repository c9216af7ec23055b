"""Keys, TLS, probes, metrics, the queue, flushing and aborting."""

import json
import logging
import re
import ssl
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from starlette.responses import Response

import plait
from plait.config.server import ServerConfig
from plait.engine.link import ThreadLink
from plait.protocol.messages import Failed
from plait.server import operations
from plait.server.errors import CODE_HEADER, QUEUE_FULL, Fault
from plait.server.listener import Listener
from tests.server.harness import ENDLESS, PATIENCE, Caller, eventually, parse_events, serving
from tests.server.scripted import scripted
from tests.support.checkpoints import greedy, random_ids
from tests.support.drafters import CHAIN, LOOKUP
from tests.support.encoders import write_encoder

USER = [{"role": "user", "content": "a secret prompt"}]
CHAT = "/v1/chat/completions"
FOREVER = {"input_ids": [1, 2, 3], "sampling_params": greedy(200_000)}
DASHBOARD = Path(__file__).parents[2] / "docs" / "grafana.json"


@pytest.fixture
def script(tiny):
    return lambda settings=None, **options: scripted(tiny().folder, tiny().tokenizer, settings, **options)


@pytest.fixture(scope="module")
def served(tiny):
    with serving(ThreadLink(), model_path=tiny().folder, max_running_requests=2, **ENDLESS, **LOOKUP, **CHAIN) as both:
        yield both


def test_keys(script):
    with script({"api_keys": ("first-key", "second-key"), "admin_api_key": "admin-key"}) as (_, caller):

        def status(path, **headers):
            return caller.http.get(path, headers=headers).status_code

        assert {status(path) for path in ("/health", "/ready", "/ping", "/health_generate", "/metrics")} == {200}
        assert {status(path) for path in ("/", "/v1/models", "/server_info", "/generate", "/nothing")} == {401}
        assert "<html" in caller.http.get("/").text  # which asks for the key
        for wrong in ("Bearer first-ke", "Bearer ", "first-key", "Basic first-key", "Bearer é".encode()):
            assert status("/v1/models", authorization=wrong.strip()) == 401
        assert status("/flush_cache", authorization="Bearer first-key") == 401
        assert status("/flush_cache", authorization="bearer admin-key") == 200
        with pytest.raises(openai.AuthenticationError):
            caller.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            caller.anthropic.messages.create(model="any", messages=USER, max_tokens=1)
        assert Caller(caller.url, "first-key").openai.models.list().data
        assert Caller(caller.url, "second-key").anthropic.messages.create(model="any", messages=USER, max_tokens=1)
        info = caller.http.get("/get_server_info", headers={"x-api-key": "admin-key"})
        assert "-key" not in info.text and info.json()["api_key"] == "<redacted>"


@pytest.mark.parametrize(("origins", "allowed"), [(("*",), "*"), (("https://a.test",), None)])
def test_browsers_of_other_origins(script, origins, allowed):
    with script({"api_keys": ("key",), "allowed_origins": origins}) as (_, caller):
        asking = {"origin": "https://b.test", "access-control-request-method": "POST"}
        before = caller.http.options(CHAT, headers=asking | {"access-control-request-headers": "authorization"})
        refused = caller.http.post(CHAT, headers=asking)
        assert [reply.headers.get("access-control-allow-origin") for reply in (before, refused)] == [allowed] * 2


def test_tls(script, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with script({"ssl_keyfile": str(key), "ssl_certfile": str(certificate)}) as (_, caller):
        trusting = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"{caller.url}/health", verify=trusting, trust_env=False).status_code == 200
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{caller.url.replace('https', 'http')}/health", trust_env=False)
    with pytest.raises(plait.ConfigError, match="matching PEM files"):
        Listener(ServerConfig(port=0, ssl_keyfile=str(certificate), ssl_certfile=str(certificate)))


@pytest.mark.parametrize("logs", [False, True])
def test_prompts_are_logged_only_if_asked_and_then_on_one_line(script, caplog, logs):
    with (
        script({"log_requests": logs, "api_keys": ("my-key",)}) as (_, caller),
        caplog.at_level(logging.DEBUG, "plait"),
    ):
        body = json.dumps({"messages": USER}, indent=1)
        assert caller.http.post(CHAT, content=body, headers={"x-api-key": "my-key"}).status_code == 200
    own = [record.getMessage() for record in caplog.records if record.name.startswith("plait")]
    assert ["secret" in line and "\n" not in line and "my-key" not in line for line in own] == [True] * logs


def test_a_full_queue_refuses_at_once_and_recovers(script):
    with script(max_queued_requests=1) as (engine, caller), ThreadPoolExecutor() as pool:
        engine.text = None
        assert "holds 3" in caller.send(CHAT, messages=USER, n=4).json()["error"]["message"]
        waiting = pool.submit(caller.post, CHAT, messages=USER, n=2)
        eventually(lambda: len(engine.requests) == 2)
        assert caller.send(CHAT, messages=USER, n=2, stream=True).status_code == 503
        last = pool.submit(caller.post, CHAT, messages=USER)
        eventually(lambda: len(engine.requests) == 3)
        full = caller.send("/v1/messages", messages=USER, max_tokens=5)
        assert (full.status_code, full.json()["error"]["type"]) == (503, "overloaded_error")
        assert full.headers[CODE_HEADER] == QUEUE_FULL == caller.send(CHAT, messages=USER).json()["error"]["code"]
        for request in engine.requests:
            engine.answer(request, "ok")
        engine.text = "ok"
        assert waiting.result() and last.result() and caller.post(CHAT, messages=USER, n=3)


def test_a_waiting_stream_is_kept_alive_and_only_the_deep_probe_fails(script, monkeypatch):
    monkeypatch.setattr(operations, "PROBE_SECONDS", 0.05)
    with script({"keep_alive_interval": 0.01}) as (engine, caller):
        engine.text = None
        with caller.http.stream("POST", CHAT, json={"messages": USER, "stream": True}) as response:
            lines = response.iter_lines()
            assert [next(lines) for _ in range(4)] == [": keep-alive", ""] * 2
            assert [caller.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 503]
            engine.answer(engine.requests[0], "ok")
            assert parse_events(lines)[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("route", "fields", "last"),
    [("/v1/responses", {"input": "hi"}, "response.failed"), ("/v1/messages", {"messages": USER}, "error")],
)
def test_a_failure_in_a_stream_of_named_events(script, route, fields, last):
    with script() as (engine, caller), ThreadPoolExecutor() as pool:
        engine.text = None
        events = pool.submit(caller.named_events, route, **fields, max_tokens=5)
        eventually(lambda: engine.requests)
        engine.deliver(Failed("It broke."))
        assert events.result()[-1]["type"] == last and "It broke." in str(events.result()[-1])


def test_the_official_clients_raise_on_a_last_event():
    async def died(scope, receive, send):
        await Response(Fault(503, "It died.").last_event(scope["path"]))(scope, receive, send)

    listener = Listener(ServerConfig(port=0))
    listener.gate.app, caller = died, Caller(listener.url)
    for create, fields in [
        (caller.openai.chat.completions.create, {"messages": USER}),
        (caller.openai.responses.create, {"input": "hi"}),
        (caller.anthropic.messages.create, {"messages": USER, "max_tokens": 1}),
    ]:
        with pytest.raises((openai.APIError, anthropic.APIError), match="It died"):
            list(create(model="any", stream=True, **fields))
    listener.stop(PATIENCE)


def test_a_stream_that_has_fallen_far_behind_gets_one_chunk(script):
    with script() as (engine, caller):
        engine.text = "few"
        assert [event["choices"][0]["text"] for event in caller.events("/v1/completions", prompt="a")] == [*"few", ""]
        engine.text = "all at once " * 9
        assert [
            event["choices"][0]["text"] for event in caller.events("/v1/completions", prompt="a", max_tokens=200)
        ] == [engine.text]


def test_metrics_count_what_was_served(served):
    frontend, caller = served
    before, asked = caller.metrics(), {"prompt": random_ids(330), "max_tokens": 40, "logit_bias": {"5": 100}}
    assert caller.http.get("/health_generate").status_code == 200
    usages = [caller.post("/v1/completions", **asked)["usage"] for _ in range(2)]
    now = caller.metrics()
    gained = {name.removeprefix("sglang:"): value - before[name] for name, value in now.items()}
    assert (gained["prompt_tokens_total"], gained["generation_tokens_total"]) == (660, 80)
    assert gained["cached_tokens_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] == 320
    assert gained["inter_token_latency_seconds_count"] == 78 and gained["num_requests_total"] == 2
    for name in ("time_to_first_token", "e2e_request_latency", "queue_time"):
        assert gained[f"{name}_seconds_count"] == gained[f"{name}_seconds_bucket{{+Inf}}"] == 2
    assert 0 < gained["queue_time_seconds_sum"] < gained["time_to_first_token_seconds_sum"]
    assert usages[0]["completion_tokens_details"]["accepted_prediction_tokens"] > 20
    info = caller.http.get("/server_info").json()
    assert now["sglang:spec_accept_length"] == info["internal_states"][0]["avg_spec_accept_length"] > 1
    assert now["sglang:max_total_num_tokens"] == info["max_total_num_tokens"] and info["version"] == plait.__version__
    eventually(lambda: caller.metrics()["sglang:gen_throughput"] > 0)
    assert caller.http.get("/model_info").json() == frontend.model_info() | {"served_model_name": "tiny"}
    assert frontend.model_info()["model_type"] == "llama"


@pytest.mark.parametrize("names", ["sglang", "vllm"])
def test_the_dashboard_reads_only_metrics_that_are_there(script, names):
    with script({"metrics_names": names}) as (_, caller):
        have = {name.partition("{")[0] for name in caller.metrics()}
    assert all(name.startswith(f"{names}:") for name in have)
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    for query in queries:
        read = set(re.findall(rf"{names}:\w+", query))
        assert read and read <= have, query


def test_abort_flush_and_the_gauges(served):
    _, caller = served

    def gauges():
        now = caller.metrics()
        return now["sglang:num_running_reqs"], now["sglang:num_queue_reqs"], now["sglang:token_usage"] > 0

    aborted = caller.metrics()["sglang:num_aborted_requests_total"]
    with ThreadPoolExecutor() as pool:
        running = []
        for rid, expected in [("a", (1, 0, True)), ("ab", (2, 0, True))]:
            running.append(pool.submit(caller.post, "/generate", **FOREVER, rid=rid))
            eventually(lambda expected=expected: gauges() == expected)
        queued = pool.submit(caller.events, CHAT, messages=USER, rid="c", n=2, ignore_eos=True)
        eventually(lambda: gauges() == (2, 2, True))
        assert caller.http.post("/flush_cache").status_code == 400 and caller.http.get("/health_generate").is_success
        flush = pool.submit(caller.http.get, "/flush_cache?timeout=100")
        assert caller.send("/abort_request", rid="c").is_success
        assert [event["choices"][0]["finish_reason"] for event in queued.result()].count("abort") == 2
        caller.send("/abort_request", rid="a")
        result = running[0].result()
        assert result["meta_info"]["finish_reason"]["type"] == "abort" and result["output_ids"]
        eventually(lambda: gauges() == (1, 0, True))
        caller.send("/abort_request", abort_all=True)
        assert running[1].result() and flush.result().text == "Cache flushed.\n"
    assert gauges() == (0, 0, False) and caller.metrics()["sglang:num_aborted_requests_total"] == aborted + 4
    assert caller.send("/abort_request").status_code == caller.http.get("/flush_cache?timeout=x").status_code == 400


@pytest.mark.parametrize(
    ("route", "fields"),
    [("/v1/embeddings", {"input": ["a", "b"]}), ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [1]})],
)
def test_an_aborted_batch_of_vectors_is_an_error(served, route, fields):
    frontend, caller = served
    with ThreadPoolExecutor() as pool:
        pool.submit(caller.post, "/generate", input_ids=[[1], [2]], sampling_params=FOREVER["sampling_params"])
        eventually(lambda: frontend.client.load.running == 2)
        waiting = pool.submit(caller.send, route, **fields)
        eventually(lambda: frontend.client.load.waiting)
        caller.send("/abort_request", abort_all=True)
    assert waiting.result().status_code == 400 and "abort_request" in waiting.result().text


def test_an_abort_reaches_a_request_whose_grammar_is_on_trial(served, monkeypatch):
    (frontend, caller), trial = served, Future()
    monkeypatch.setattr(frontend.streams.prepare_for_grammars(), "begin", lambda _: trial)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(caller.post, "/generate", text="a", sampling_params={"regex": "a{99}"}, rid="mine")
        eventually(lambda: frontend.streams._open)
        caller.send("/abort_request", rid="mine")
        trial.set_result("")
    assert waiting.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_an_echo_ends_where_its_prompt_was_cut(script):
    with script(allow_auto_truncate=True, context_length=11) as (_, caller):
        assert caller.post("/v1/completions", prompt="x" * 50, echo=True)["choices"][0]["text"] == "x" * 9


@pytest.mark.parametrize("truncates", [False, True])
def test_tokens_are_counted_far_past_the_context(script, truncates):
    with script(allow_auto_truncate=truncates, context_length=64) as (_, caller):

        def count(length):
            return caller.send("/v1/messages/count_tokens", messages=[{"role": "user", "content": "x" * length}])

        assert count(50_001).json()["input_tokens"] - count(1).json()["input_tokens"] == 50_000
        assert "4,000,000 characters" in count(4_000_000).text


def test_a_higher_priority_leaves_the_queue_first(served):
    frontend, caller = served
    with ThreadPoolExecutor(4) as pool:
        calls = {}
        for rid, priority in [("a", 0), ("b", 0), ("low", 0), ("high", 1)]:
            calls[rid] = pool.submit(caller.post, "/generate", **FOREVER, rid=rid, priority=priority)
            eventually(lambda: frontend.client.load.running + frontend.client.load.waiting == len(calls))
        caller.send("/abort_request", rid="a")
        eventually(lambda: (frontend.client.load.running, frontend.client.load.waiting) == (2, 1))
        steps = frontend.client.steps
        eventually(lambda: frontend.client.steps > steps + 2)
        caller.send("/abort_request", abort_all=True)
    assert calls["high"].result()["output_ids"] and not calls["low"].result()["output_ids"]


def test_rerank_in_both_shapes(tmp_path):
    write_encoder(folder := tmp_path, "BertForSequenceClassification", num_labels=1)
    asked = {"query": "a", "documents": ["b c", "d", "e f g"], "top_n": 2}
    with serving(ThreadLink(), model_path=folder) as (_, caller), plait.Engine(folder, dtype="float32") as engine:
        ranked, expected = caller.post("/v1/rerank", **asked), engine.rerank(**asked)
        assert ranked == [entry | {"score": pytest.approx(entry["score"], abs=1e-4)} for entry in expected]
        best = caller.post("/rerank", **asked)["results"][0]
        assert (best["index"], best["document"]["text"]) == (expected[0]["index"], expected[0]["document"])
        assert caller.http.get("/health_generate").is_success
        assert "classifier" in caller.send("/v1/embeddings", input="a").text
