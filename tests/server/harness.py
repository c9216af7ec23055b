"""Servers on loopback, and ways to talk to them."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress

import httpx
import openai
import psutil

from plait.config.engine import EngineConfig
from plait.engine.frontend import Frontend
from plait.engine.quota import SERVER_QUOTA
from plait.server.app import create_app
from plait.server.listener import Listener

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
    *events, last = [line.removeprefix("data: ") for line in lines if line]
    assert last == "[DONE]"
    return [_strict(event) for event in events]


class Caller:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)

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


@contextmanager
def serving(link, **options):
    """A server in this process, which starts at once and can be looked into."""
    frontend = Frontend(EngineConfig.parse({"dtype": "float32", "device": "cpu", **options}), link, SERVER_QUOTA)
    with closing(frontend.client):
        listener = Listener("127.0.0.1", 0)
        listener.app = create_app(frontend, "tiny")
        yield frontend, Caller(listener.url)
        listener.stop(PATIENCE)


class Server(Caller):
    """`plait serve`, with options given as keywords."""

    def __init__(self, model, port=0, env=None, **options):
        command = [sys.executable, "-m", "plait", "serve", str(model), f"--port={port}", "--device=cpu"]
        for name, value in options.items():
            command.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=env)
        if port:
            super().__init__(f"http://127.0.0.1:{port}")

    def ready(self):
        self.announcement = self.process.stdout.readline()
        assert self.announcement, self.log
        super().__init__(re.search(r"http://\S+", self.announcement)[0])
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
