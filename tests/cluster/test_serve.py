"""Replicas on a real cluster of two nodes, which the tests share; and `plait serve --dp-size`, which starts its own."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

import plait
from plait.cli.main import run
from plait.cluster.connect import connect
from plait.cluster.local import _deploy
from plait.cluster.machine import _fitted
from plait.cluster.relay import Relay, _patience
from plait.cluster.replica import Call, Whole
from plait.cluster.serve import build, replicas
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.engine.link import ThreadLink
from plait.server.operations import PROBES
from tests.server.harness import ENDLESS, PATIENCE, Caller, Server, eventually, has_ended, serving
from tests.support.cluster import beyond_loopback, family, sockets, two_nodes
from tests.support.cores import preset_of

KEY, ADMIN_KEY = "key-of-the-users", "key-of-the-admin"
ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
CHAT = "/v1/chat/completions"
GIB = 1 << 30


class Cluster(Caller):
    def __init__(self, url):
        super().__init__(url, KEY)
        self.http.headers["authorization"] = f"Bearer {KEY}"

    def each(self, metric):
        time.sleep(0.1)  # or a test that waits on one would take the cores from the replicas
        prefix = f"sglang:{metric}{{"
        return {name[len(prefix) : -1]: value for name, value in self.metrics().items() if name.startswith(prefix)}

    def await_running(self, count):
        eventually(lambda: sum(self.each("num_running_reqs").values()) == count)

    def process(self, replica, application="default"):
        details = serve.context._get_global_client().get_serve_details()["applications"][application]["deployments"]
        [pid] = [own["pid"] for own in details["replica"]["replicas"] if own["replica_id"] == replica]
        return psutil.Process(pid)


@contextmanager
def endless(caller, text, route=CHAT, **fields):
    """Gives the replica of a stream that would run for hours, and its lines."""
    body = {"messages": [{"role": "user", "content": text}], "input": text, "max_tokens": 400_000, "ignore_eos": True}
    with caller.http.stream("POST", route, json=body | {"stream": True, "temperature": 0} | fields) as response:
        assert response.status_code == 200
        yield response.headers["x-plait-replica"], filter(None, response.iter_lines())


def replica_of(caller, text):
    response = caller.send(CHAT, messages=[{"role": "user", "content": text}], max_tokens=1)
    assert response.status_code == 200, response.text
    return response.headers["x-plait-replica"]


def logs_in(folder):
    texts = [path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()]
    assert len(texts) > 10
    return texts


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def test_the_command(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    options = {"ssl_keyfile": key, "ssl_certfile": certificate, "api_key": KEY, "drain_timeout": 1000, **ENDLESS}
    with Server(tiny().folder, dp_size=2, **options) as server:
        assert "\nreplicas  2," in server.ready().announcement
        trust = ssl.create_default_context(cafile=certificate)
        server.http = httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=PATIENCE)
        assert server.send(CHAT).status_code == 401
        server.http.headers["x-api-key"] = KEY
        with endless(server, "one") as (one, lines), endless(server, "two") as (two, _):
            processes = family(server.process.pid)
            assert one != two and not beyond_loopback(sockets(processes))
            # That one would ask the clouds' metadata services.
            assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
            [folder] = [Path(own.cmdline()[-2]) for own in processes if "plait.cluster.sweep" in own.cmdline()]
            assert not any(KEY in text for text in logs_in(folder))
            server.process.terminate()
            eventually(lambda: server.http.get("/health").status_code == 503)
            assert all("error" not in json.loads(next(lines)[6:]) for _ in range(50))
            server.process.terminate()
            *_, error, last = lines
        assert "shutting down" in error and last == "data: [DONE]"
        assert server.process.wait(PATIENCE) == 0, server.log
        assert "Traceback" not in server.log  # on a busy machine, Ray may warn of slow processes
    eventually(lambda: all(map(has_ended, processes)))
    assert not folder.exists()


def test_the_sweep_ends_what_a_killed_ray_leaves(tmp_path):
    with subprocess.Popen(["sh", "-c", "sleep 600 & wait"]) as raylet:
        [agent] = eventually(psutil.Process(raylet.pid).children)
        subprocess.run([sys.executable, "-m", "plait.cluster.sweep", tmp_path, str(raylet.pid)], input="", check=True)
        eventually(lambda: has_ended(agent))
    assert not tmp_path.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--revision=1", "--model=/no/model"], "/no/model"),
        (["m", "--base-gpu-id=1"], "CUDA_VISIBLE_DEVICES"),
        (["m", "--device=cuda:0"], "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_command_refuses_before_ray_starts(flags, words, capsys, monkeypatch):
    monkeypatch.setattr("plait.cluster.machine.connect", None)
    assert run(["serve", *flags, "--dp=2", "--port=0"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_replicas_share_a_machine():
    blueprint = preset_of("llama-3.2-1b")
    assert _fitted(blueprint, 2, {"memory": 64 * GIB}).max_total_tokens is None
    config = _fitted(blueprint, 8, {"memory": 64 * GIB})
    assert config.device == "cpu" and config.max_total_tokens == pytest.approx(4 * GIB / (32 << 10), rel=0.01)
    with pytest.raises(plait.ConfigError, match="2 replicas need 4 GPUs, but 3 are visible"):
        _fitted(preset_of("llama-3.2-1b", device="cuda", tp_size=2), 2, {"GPU": 3})


@pytest.mark.parametrize(("address", "words"), [("nowhere", "HOST:PORT, or auto"), (None, "No Ray cluster answers")])
def test_a_bad_address(address, words):
    with pytest.raises(plait.ConfigError, match=words), connect(address or f"127.0.0.1:{free_port()}"):
        pass


def replica_deployment(application):
    return application._bound_deployment.init_args[0]._bound_deployment


def test_the_kuberay_example_fits_rays_schema_and_builds():
    service = yaml.safe_load((Path(__file__).parents[2] / "deploy/kuberay.yaml").read_text())["spec"]
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(service["serveConfigV2"])).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    replica = replica_deployment(build(application.args))
    assert [own.name for own in application.deployments] == [replica.name]
    assert replica.init_args[0].context_length == 32768
    pod = service["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > replica._deployment_config.graceful_shutdown_timeout_s >= 1800
    [head] = service["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert all(hasattr(serve._private.constants, variable["name"]) for variable in head["env"])
    [worker] = pod["containers"]
    assert replica.ray_actor_options["num_gpus"] == int(worker["resources"]["limits"]["nvidia.com/gpu"])


def test_args_may_be_text_as_serve_run_gives_them():
    args = {"model": "7", "tp-size": "2", "data_parallel_size": "3", "enforce-eager": "1", "enable-metrics": "true"}
    replica = replica_deployment(build(args | {"mem-fraction-static": ".5"}))
    expected = {"model_path": "7", "tp_size": 2, "disable_cuda_graph": True, "mem_fraction_static": 0.5}
    assert replica.init_args[0] == EngineConfig(**expected, device="cuda")
    assert (replica.num_replicas, replica.ray_actor_options["num_gpus"]) == (3, 2)


@pytest.mark.parametrize(
    ("name", "words"), [("port", "http_options"), ("api-key", "PLAIT_API_KEY"), ("base_gpu_id", "Ray gives each")]
)
def test_args_that_are_refused(name, words):
    with pytest.raises(plait.ConfigError, match=words):
        build({"model": "m", name: 1})


@pytest.mark.parametrize(
    ("route", "seconds"),
    [
        ("/metrics?timeout=60", 5),
        ("/health_generate", 25),
        ("/flush_cache?timeout=60", 65),
        ("/reset_prefix_cache?timeout=0.5", 5.5),
        *[(f"/flush_cache?timeout={bad}", 5) for bad in ("x", "-9", "inf", "nan")],
    ],
)
def test_the_wait_for_replicas_outlasts_the_routes_own(route, seconds):
    path, _, query = route.partition("?")
    assert _patience(Call("GET", path, query.encode(), b"")) == seconds


def test_a_probe_returns_at_the_first_200(monkeypatch):
    monkeypatch.setattr("plait.cluster.relay._patience", lambda call: None)  # no limit
    answers = [asyncio.Event().wait, *(AsyncMock(return_value=Whole("", status, [], b"")) for status in (503, 200))]
    handle = Mock()
    handle.broadcast()._fetch_replica_results_async = AsyncMock(return_value=[Mock(get_async=own) for own in answers])
    asking = Relay(handle, ServerConfig())._ask_all(Call("GET", "/health", b"", b""))
    assert asyncio.run(asyncio.wait_for(asking, PATIENCE)).status_code == 200


def test_a_replica_is_given_up_after_half_a_minute_of_silence():
    timeout = replica_deployment(build({"model": "m"}))._deployment_config.health_check_timeout_s
    assert timeout * serve._private.constants.REPLICA_HEALTH_CHECK_UNHEALTHY_THRESHOLD == 30


@pytest.fixture(scope="class")
def cluster(tiny):
    with two_nodes() as address, connect(address), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_API_KEY", KEY)
        patch.setenv("PLAIT_ADMIN_API_KEY", ADMIN_KEY)
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": (port := free_port())})
        args = {"model": str(tiny().folder), "device": "cpu", "dtype": "float32", "dp_size": 2, **ENDLESS}
        args |= {"allowed_origins": ["https://a.example"], "preferred_sampling_params": {"ignore_eos": True}}
        serve.run(build(args | {"random_seed": 1}), route_prefix="/llm")
        yield Cluster(f"http://127.0.0.1:{port}/llm")


def converse(caller):
    """Eight conversations of four turns under one system prompt. Gives their cached tokens and their replicas."""
    chats = [[{"role": "system", "content": "Answer with care. " * 18}] for _ in range(8)]
    cached, homes = 0, [set() for _ in chats]
    for turn in range(4):
        for user in range(8) if turn % 2 else (3, 0, 6, 1, 7, 4, 2, 5):  # so that taking turns would not do
            chats[user].append({"role": "user", "content": f"{user} asks for the {turn}th time. " * 14})
            response = caller.send(CHAT, messages=chats[user], max_tokens=4, temperature=0, ignore_eos=True)
            reply = response.json()
            assert reply["usage"]["prompt_tokens"] >= 320
            chats[user].append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            homes[user].add(response.headers.get("x-plait-replica"))
    return cached, homes


class TestCluster:
    def test_replicas_with_one_random_seed_sample_differently(self, cluster):
        """It comes first, while the replicas have drawn equally many seeds. The salts spread the requests."""
        ask = partial(cluster.send, "/v1/completions", prompt="poem", max_tokens=30, temperature=1)
        for fields, texts in (({}, 6), ({"seed": 7}, 1)):
            replies = [ask(cache_salt=f"{texts} {n}", **fields) for n in range(6)]
            assert len({reply.headers["x-plait-replica"] for reply in replies}) == 2
            assert len({reply.json()["choices"][0]["text"] for reply in replies}) == texts

    def test_the_official_clients_stream_from_a_replica_on_each_node(self, cluster):
        served = {}
        for word in ("one", "two"):
            asked = {"model": "any", "messages": [{"role": "user", "content": word}], "max_tokens": 20}
            options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
            stream = cluster.openai.chat.completions.create(**asked, **options, stream=True, temperature=0)
            *chunks, last = stream
            assert len(chunks) > 2 and last.usage.completion_tokens == 20
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            served[stream.response.headers["x-plait-replica"]] = text
            [whole] = cluster.post(CHAT, **asked, temperature=0, ignore_eos=True)["choices"]
            assert text == whole["message"]["content"]
        with cluster.anthropic.messages.stream(**asked) as stream:
            assert stream.get_final_message().usage.output_tokens > 0
        assert len({cluster.process(replica).ppid() for replica in served}) == 2  # each node's raylet

    def test_conversations_reuse_as_much_as_on_one_replica(self, cluster, tiny):
        with serving(ThreadLink(), model_path=tiny().folder, **ENDLESS) as (_, one):
            alone, _ = converse(one)
        cached, homes = converse(cluster)
        assert cached >= 0.9 * alone > 10_000
        assert all(len(own) == 1 for own in homes) and 3 <= homes.count(homes[0]) <= 5

    def test_an_overloaded_replica_is_passed_over_and_hanging_up_aborts(self, cluster):
        home, aborted = replica_of(cluster, "hot"), cluster.each("num_aborted_requests_total")
        with ExitStack() as stack:
            chosen = [stack.enter_context(endless(cluster, "hot"))[0] for _ in range(9)]
            assert chosen[:8] == [home] * 8 and chosen[8] != home
            cluster.await_running(9)
        cluster.await_running(0)
        gained = {own: count - aborted[own] for own, count in cluster.each("num_aborted_requests_total").items()}
        assert gained == {home: 8, chosen[8]: 1}

    def test_hanging_up_aborts_a_request_that_does_not_stream(self, cluster):
        body = json.dumps({"prompt": "hi", "max_tokens": 400_000, "ignore_eos": True})
        head = f"POST /llm/v1/completions HTTP/1.0\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", cluster.http.base_url.port)) as connection:
            connection.sendall((head + body).encode())
            cluster.await_running(1)
        cluster.await_running(0)

    def test_an_operators_routes_reach_every_replica(self, cluster):
        def cached(letter):
            reply = cluster.post("/generate", text=letter * 100, sampling_params={"max_new_tokens": 1})
            return reply["meta_info"]["cached_tokens"]

        with endless(cluster, "left", rid="left") as (one, left), endless(cluster, "right") as (two, right):
            assert one != two
            cluster.http.post("/abort_request", json={"rid": "left"}, headers=ADMIN)
            assert '"abort"' in list(left)[-2]
            assert cluster.http.post("/flush_cache", headers=ADMIN).status_code == 400  # one is still busy
            cluster.http.post("/abort_request", json={"abort_all": True}, headers=ADMIN)
            assert '"abort"' in list(right)[-2]
        assert list(map(cached, "xyxy")) == [0, 0, 96, 96]
        assert cluster.http.post(f"/flush_cache?timeout={PATIENCE}", headers=ADMIN).status_code == 200
        assert list(map(cached, "xy")) == [0, 0]
        info = cluster.http.get("/server_info").json()
        assert (info["dp_size"], info["api_key"]) == (2, "<redacted>")
        assert {state["replica"] for state in info["internal_states"]} == {one, two}
        assert cluster.http.get("/health_generate").status_code == 200

    def test_a_frozen_replica_holds_up_no_route_of_an_operators(self, cluster):
        frozen, alive = cluster.each("num_running_reqs")
        with ThreadPoolExecutor() as pool, ExitStack() as stack:
            (process := cluster.process(frozen)).suspend()
            stack.callback(process.resume)
            metrics = pool.submit(cluster.each, "num_running_reqs")
            abort = pool.submit(cluster.http.post, "/abort_request", json={"abort_all": True}, headers=ADMIN)
            assert [cluster.http.get(path).status_code for path in PROBES] == [200] * len(PROBES)
            assert list(metrics.result()) == [alive]
            assert abort.result().status_code == 503 and "1 of the replicas did not answer" in abort.result().text
        eventually(lambda: cluster.each("num_running_reqs").keys() == {frozen, alive})

    def test_keys_origins_and_errors_are_the_plain_servers(self, cluster):
        stranger = Caller(cluster.url)
        assert stranger.send("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert stranger.http.get("/health").status_code == 200 and cluster.send("/flush_cache").status_code == 401
        for origin, allowed in (("https://a.example", True), ("https://b.example", False)):
            headers = cluster.http.get("/v1/models", headers={"origin": origin}).headers
            assert ("access-control-allow-origin" in headers) == allowed
        assert "not valid JSON" in cluster.http.post(CHAT, content="{").json()["error"]["message"]
        assert [cluster.http.get(path).status_code for path in ("/", "/absent", CHAT)] == [200, 404, 405]
        assert cluster.post("/tokenize", prompt="x" * 300_000)["count"] >= 300_000  # through Ray's object store

    def test_ray_keeps_to_loopback_and_shows_no_key(self, cluster):
        found = sockets(family()[1:])
        assert any("ServeReplica" in title for _, title in found) and not beyond_loopback(found)
        logs = Path(ray._private.worker._global_node.get_logs_dir_path())
        shown = [*logs_in(logs), str(serve.context._get_global_client().get_serve_details())]
        assert not ray._private.auto_init_hook.enable_auto_connect
        assert not any(KEY in text or ADMIN_KEY in text for text in shown)

    def test_a_replica_that_cannot_start_gives_the_engines_own_line(self, cluster, monkeypatch):
        monkeypatch.setattr("plait.cluster.local.replicas", partial(replicas, ray_actor_options={"num_cpus": 0}))
        config = EngineConfig(model_path="/no/model", device="cpu")
        with pytest.raises(plait.ConfigError) as alone:
            draw_up(config)
        with pytest.raises(plait.ConfigError) as relayed:
            _deploy(config, ServerConfig())
        serve.delete("plait")
        assert str(relayed.value) == str(alone.value)

    @pytest.mark.parametrize("victim", ["replica", pytest.param("engine", marks=pytest.mark.long)])
    def test_a_death_fails_only_its_own_requests_and_the_replica_is_replaced(self, cluster, victim):
        with ExitStack() as stack:
            dead, chat = stack.enter_context(endless(cluster, f"{victim} dies"))
            _, messages = stack.enter_context(endless(cluster, f"{victim} dies", "/v1/messages"))
            _, responses = stack.enter_context(endless(cluster, f"{victim} dies", "/v1/responses"))
            alive, spared = stack.enter_context(endless(cluster, f"{victim} lives"))
            processes = family(cluster.process(dead).pid)
            [engine] = [process for process in processes if "plait.engine.child" in process.cmdline()]
            (engine if victim == "engine" else processes[0]).kill()
            *_, error, last = chat
            assert json.loads(error[6:])["error"]["type"] == "server_error" and last == "data: [DONE]"
            assert list(messages)[-2] == "event: error"
            assert list(responses)[-2] == ("event: response.failed" if victim == "engine" else "event: error")
            assert replica_of(cluster, f"{victim} dies") == alive != dead
            assert cluster.http.get("/health").status_code == 200
            cluster.http.post("/abort_request", json={"abort_all": True}, headers=ADMIN)
            assert '"abort"' in list(spared)[-2]
        eventually(lambda: len(cluster.each("num_running_reqs").keys() - {dead}) == 2)
        assert len({replica_of(cluster, f"after the {victim}, {n}") for n in range(2)} - {dead}) == 2
        eventually(lambda: all(map(has_ended, processes)))

    @pytest.mark.long
    def test_replicas_come_with_load_take_what_a_full_one_refuses_and_go_when_their_streams_end(self, cluster, tiny):
        def states():
            time.sleep(0.2)
            deployments = serve.status().applications["small"].deployments
            return deployments["replica"].replica_states if deployments else {}

        args = {"model": str(tiny().folder), "device": "cpu", "max-running-requests": 2, "max-queued-requests": 1}
        args |= {"drain-timeout": PATIENCE}
        scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 0.5, "metrics_interval_s": 0.2}
        scaling |= {"look_back_period_s": 0.5, "upscale_delay_s": 0, "downscale_delay_s": 10 * PATIENCE}
        replica = {"name": "replica", "autoscaling_config": scaling, "ray_actor_options": {"num_cpus": 0}}
        application = {"name": "small", "route_prefix": "/small", "import_path": "plait.cluster.serve:build"}
        config = {"applications": [application | {"args": args | ENDLESS, "deployments": [replica]}]}
        serve.context._get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
        eventually(lambda: states() == {"RUNNING": 1})
        small = Cluster(cluster.url.replace("/llm", "/small"))
        eventually(lambda: small.http.get("/health").status_code == 200)  # the proxy has learnt the route
        with endless(small, "load"):
            eventually(lambda: sum(states().values()) == 2)  # it ends here, to leave the cores to the new one
        eventually(lambda: len(small.each("num_running_reqs")) == 2)
        small.await_running(0)
        # To the router these three samples are one request, so it tries their replica first.
        with (
            endless(small, "full", n=3, temperature=1) as (full, _),
            endless(small, "full", n=3, temperature=1) as (other, _),
        ):
            assert other != full
            refused = small.send(CHAT, messages=[{"role": "user", "content": "full"}])
            assert refused.status_code == 503 and "The request queue is full, at 1" in refused.text
            small.await_running(4)
        small.await_running(0)
        with ExitStack() as stack:
            first, second, third = [stack.enter_context(endless(small, "hot"))[0] for _ in range(3)]
            assert first == second != third
        small.await_running(0)
        with endless(small, "left") as (one, left), endless(small, "right") as (two, right):
            streams, processes = {one: left, two: right}, {own: small.process(own, "small") for own in (one, two)}
            scaling["max_replicas"] = 1
            serve.context._get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
            eventually(lambda: states() == {"RUNNING": 1, "STOPPING": 1})
            [staying] = eventually(lambda: len(answering := small.each("num_running_reqs")) == 1 and answering)
            [leaving] = streams.keys() - {staying}
            assert {replica_of(small, text) for text in ("left", "right")} == {staying}
            assert all("error" not in json.loads(next(streams[leaving])[6:]) for _ in range(50))
            gone = family(processes[leaving].pid)
            assert any("plait.engine.child" in process.cmdline() for process in gone)
        eventually(lambda: states() == {"RUNNING": 1} and all(map(has_ended, gone)))
        assert replica_of(small, "left") == staying
