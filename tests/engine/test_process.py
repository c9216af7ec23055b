"""The link to an engine in a child process. The server's tests cover engines that are killed or stuck."""

import json
import shutil
import signal
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from plait import ConfigError, EngineError
from plait.config.engine import EngineConfig
from plait.engine.calls import generate_call
from plait.engine.frontend import Frontend
from plait.engine.link import ThreadLink
from plait.engine.process import ProcessLink
from tests.support.checkpoints import greedy, random_ids


def start(folder, link):
    options = {"dtype": "float32", "max_total_tokens": 512, "skip_tokenizer_init": True}
    return Frontend(EngineConfig.parse({"model_path": folder, **options}), link)


def call_for(frontend, prompt):
    return generate_call(frontend.intake, None, prompt, greedy(5), {"return_logprob": True}, stream=False)


def with_request(call, **changes):
    call.replies[0].request = msgspec.structs.replace(call.replies[0].request, **changes)
    return call.replies


def test_a_child_serves_until_it_can_no_longer_hear(tiny, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('the working folder is on the import path')")
    monkeypatch.chdir(tmp_path)
    link, prompt = ProcessLink(watchdog_seconds=2), random_ids(40)
    frontend = start(tiny().folder, link)
    with closing(frontend.client):
        time.sleep(2.5)  # an idle engine is not a stuck one
        with pytest.raises(OverflowError):  # what cannot be sent fails alone
            list(frontend.streams.updates(with_request(call_for(frontend, prompt), seed=2**70)))
        for cached, flush in ((0, False), (32, True), (0, False)):
            call = call_for(frontend, prompt)
            list(frontend.streams.updates(call.replies))
            tiny().assert_greedy(prompt, call.results())
            assert call.replies[0].cached_tokens == cached
            assert not flush or frontend.client.flush_cache()
        with pytest.raises(EngineError, match="ended with status 1"):  # what cannot be read ends the child
            list(frontend.streams.updates(with_request(call_for(frontend, prompt), seed="x")))
    assert link.child.returncode == 1


def test_a_refusal_in_the_child_reaches_the_caller(tiny, tmp_path, capfd):
    folder, link = shutil.copytree(tiny().folder, tmp_path / "model"), ProcessLink(60)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    capfd.readouterr()
    with pytest.raises(ConfigError, match=r"layers\.2\."):
        start(folder, link)
    assert link.child.returncode is not None and capfd.readouterr().err == ""


def test_a_link_that_breaks_fails_the_start(tiny, monkeypatch):
    monkeypatch.setattr(ProcessLink, "_relay", lambda *_: 1 / 0)
    link = ProcessLink(60)
    with pytest.raises(EngineError, match="link to the engine failed"):
        start(tiny().folder, link)
    assert link.child.returncode is not None


@pytest.mark.parametrize("make_link", [lambda: ProcessLink(60), ThreadLink])
def test_ctrl_c_while_a_link_starts_its_threads(tiny, monkeypatch, make_link):
    folder, begin, threads = tiny().folder, threading.Thread.start, []

    def interrupted(thread):
        threads.append(thread)
        signal.raise_signal(signal.SIGINT)
        begin(thread)

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            start(folder, make_link())
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert threads and not any(thread.is_alive() for thread in threads)


def test_a_temporary_folder_too_long_for_sockets(tiny, tmp_path, monkeypatch):
    model, folder = tiny().folder, Path(tmp_path, "x" * 100)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with pytest.raises(ConfigError, match="TMPDIR"):
        start(model, ProcessLink(60))
    assert not list(folder.iterdir())
