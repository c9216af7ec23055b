"""Servers on loopback, and ways to talk to them."""

import json
import re
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import cached_property

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from plait.config.engine import EngineConfig
from plait.config.server import ServerConfig
from plait.engine.frontend import Frontend
from plait.engine.quota import SERVER_QUOTA
from plait.server.app import create_app
from plait.server.listener import Listener

_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client would read the system's certificates
PATIENCE = 120  # seconds; only a failing test waits this long
# A request that fills this context would run for hours, so one that ends was stopped.
ENDLESS = {"json_model_override_args": '{"max_position_embeddings": 500000}', "max_total_tokens": 500_000}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def parse_events(lines):
    *events, last = [line.removeprefix("data: ") for line in lines if line and not line.startswith(":")]
    assert last == "[DONE]"
    return [_strict(event) for event in events]


class Caller:
    """Its official clients refuse any reply that does not fit their types."""

    def __init__(self, url, key="none"):
        self.url, self._options = url, {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=_TLS)

    @cached_property
    def openai(self):
        direct = openai.DefaultHttpxClient(trust_env=False, verify=_TLS)
        return openai.OpenAI(base_url=f"{self.url}/v1", http_client=direct, **self._options)

    @cached_property
    def lenient_openai(self):
        """For streamed and echoed completions, whose types forbid the nulls that OpenAI itself sends."""
        return self.openai.copy(_extra_kwargs={"_strict_response_validation": False})

    @cached_property
    def anthropic(self):
        direct = anthropic.DefaultHttpxClient(trust_env=False, verify=_TLS)
        return anthropic.Anthropic(base_url=self.url, http_client=direct, **self._options)

    def send(self, route, **body):
        return self.http.post(route, content=json.dumps(body))

    def post(self, route, **body):
        response = self.send(route, **body)
        assert response.status_code == 200, response.text
        return _strict(response.text)

    def events(self, route, **body):
        response = self.send(route, **body, stream=True)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return parse_events(response.text.splitlines())

    def named_events(self, route, **body):
        response = self.send(route, **body, stream=True)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        lines = [line for line in response.text.splitlines() if line and not line.startswith(":")]
        events = [_strict(line.removeprefix("data: ")) for line in lines[1::2]]
        assert lines[::2] == [f"event: {event['type']}" for event in events]
        return events

    def metrics(self):
        """By name, with the labels other than the model's name in braces."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert all(sample.labels.pop("model_name") for sample in samples)
        return {s.name + "".join(f"{{{value}}}" for value in s.labels.values()): s.value for s in samples}


@contextmanager
def serving(link, settings=None, **options):
    """A server in this process, which starts at once and can be looked into."""
    frontend = Frontend(EngineConfig.parse({"dtype": "float32", "device": "cpu", **options}), link, SERVER_QUOTA)
    settings = ServerConfig(port=0, **{"served_model_names": ("tiny",), **(settings or {})})
    with closing(frontend):
        listener = Listener(settings)
        listener.gate.app = create_app(frontend, settings)
        yield frontend, Caller(listener.url)
        listener.stop(PATIENCE)


class Server(Caller):
    """`plait serve`, with options given as keywords."""

    def __init__(self, model, port=0, env=None, **options):
        command = [sys.executable, "-m", "plait", "serve", str(model), f"--port={port}", "--device=cpu"]
        for name, value in {"log_level": "warning", **options}.items():
            command.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=env)
        if port:
            super().__init__(f"http://127.0.0.1:{port}")

    def ready(self):
        self.announcement = ""
        while not (url := re.search(r"https?://\S+", self.announcement)):
            line = self.process.stdout.readline()
            assert line, self.log
            self.announcement += line
        super().__init__(url[0])
        return self

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    @property
    def child(self):
        [child] = eventually(psutil.Process(self.process.pid).children)
        return child

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE)
        self.process.kill()
        self.process.stdout.close()
        self._log.close()
