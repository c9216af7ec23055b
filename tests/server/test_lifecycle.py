"""Starting, stopping and failing. These servers have no tokenizer, which makes them quick to start."""

import os
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.server.harness import ENDLESS, PATIENCE, Server, eventually, has_ended, parse_events
from tests.support.checkpoints import greedy, random_ids

FOREVER = {"input_ids": [1, 2, 3], "sampling_params": greedy(200_000)}


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        yield folder


@pytest.fixture
def launch(tiny, scratch):
    def start(**options):
        options |= ENDLESS | {"dtype": "float32", "skip_tokenizer_init": True, "incremental_streaming_output": True}
        return Server(tiny().folder, env=os.environ | {"TMPDIR": scratch}, **options)

    return start


def leftovers(folder):
    return [name for name in os.listdir(folder) if name.startswith("plait")]


@contextmanager
def waiting_clients(server, words):
    """One streams and one does not. Once the block has ended, both must get an error with these words."""
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(server.send, "/generate", **FOREVER)
        with server.http.stream("POST", "/generate", json={**FOREVER, "stream": True}) as response:
            lines = response.iter_lines()
            for _ in range(100):
                next(lines)
            yield
            error = parse_events(lines)[-1]
        assert words in error["error"]["message"] and error["error"]["type"] == "server_error"
        assert (whole.result().status_code, whole.result().json()) == (503, error)


def health(server):
    with suppress(httpx.TransportError):
        return server.http.get("/health").status_code


def test_sigterm_drains_short_requests_ends_the_others_with_an_error_and_exits_cleanly(launch, scratch, tiny):
    with launch(drain_timeout=4) as server:
        child, prompt = server.ready().child, random_ids(9)
        tiny().assert_greedy(prompt, server.post("/generate", input_ids=prompt, sampling_params=greedy(4)))
        assert "skip_tokenizer_init" in server.send("/v1/completions", prompt="hi").json()["error"]["message"]
        with (
            waiting_clients(server, "shutting down"),
            server.http.stream(
                "POST", "/generate", json={**FOREVER, "sampling_params": greedy(50), "stream": True}
            ) as short,
        ):
            server.process.terminate()
            assert eventually(lambda: health(server) != 200) and health(server) == 503
            assert "shutting down" in server.send("/generate", **FOREVER).text
            assert server.http.get("/metrics").status_code == 200
            assert parse_events(short.iter_lines())[-1]["meta_info"]["completion_tokens"] == 50
        assert (server.process.wait(PATIENCE), server.log) == (0, "")
        assert has_ended(child) and not leftovers(scratch)


def test_health_fails_while_loading_and_ctrl_c_ends_the_load(launch, scratch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with launch(port=port) as server:
        child = server.child
        assert eventually(lambda: health(server)) == 503
        assert "still loading" in server.send("/generate", **FOREVER).json()["error"]["message"]
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(PATIENCE), server.log) == (0, "")
        assert has_ended(child) and not leftovers(scratch)


@pytest.mark.parametrize(("blow", "words"), [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "no progress for 3")])
def test_an_engine_that_dies_or_sticks_fails_health_and_clients(launch, blow, words):
    with launch(watchdog_timeout=3) as server:
        child = server.ready().child
        with waiting_clients(server, words):
            assert health(server) == 200
            child.send_signal(blow)
        assert health(server) == server.send("/generate", **FOREVER, stream=True).status_code == 503
        eventually(lambda: has_ended(child) and words in server.log)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(PATIENCE), len(server.log.splitlines())) == (0, 1)


def test_a_busy_engine_exits_when_the_server_is_killed(launch, scratch):
    with launch() as server:
        child = server.ready().child
        with server.http.stream("POST", "/generate", json={**FOREVER, "stream": True}) as response:
            next(lines := response.iter_lines())
            assert leftovers(scratch)
            server.process.kill()
            eventually(lambda: has_ended(child))
            with pytest.raises(httpx.TransportError):
                list(lines)
        assert not leftovers(scratch)
