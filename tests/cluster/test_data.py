"""Batch jobs and `Predictor` on a real cluster of two nodes."""

import asyncio
import os
import signal
import time
import tomllib
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from tempfile import gettempdir
from unittest.mock import Mock

import numpy as np
import pytest

import plait
from plait.batch.output import Output
from plait.batch.rows import Source
from plait.cluster import Predictor, connect, data, machine
from plait.cluster.data import BatchEngine, divide_nodes
from plait.config.engine import EngineConfig
from tests.batch import conftest
from tests.batch.jobs import GREEDY, chats, replies, write_lines
from tests.support.cluster import beyond_loopback, family, kill_second_node, sockets, two_nodes
from tests.support.encoders import assert_same, vectors, write_encoder

batch, in_a_thread = conftest.batch, conftest.in_a_thread

PROMPTS = [f"prompt {number}" for number in range(120)]
OPTIONS = {"dtype": "float32", "device": "cpu", "max_total_tokens": 4096}
PARAMS = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def address():
    with two_nodes() as address:
        yield address


def test_a_job_that_loses_a_worker_and_then_a_node_writes_every_row_once(batch, engine, address, tmp_path, monkeypatch):
    from ray._private.state import actors

    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    assert batch(write_lines(tmp_path / "in", PROMPTS[:5]), "out", *GREEDY)[0] == 0
    begun, write, seen = (tmp_path / "out").read_bytes(), Output.write, {}
    write_lines(tmp_path / "in", [*PROMPTS, 5])

    def engines():
        return [actor for actor in actors().values() if "BatchEngine" in actor["ActorClassName"]]

    def watched(output, line):
        if output.rows == 5:  # the engine that was ready first has been given all the chunks that it takes
            seen["killed"] = min((e for e in engines() if e["State"] == "ALIVE"), key=lambda e: e["StartTime"])
            assert seen["killed"]["Pid"] in [process.pid for process in family()]
            os.kill(seen["killed"]["Pid"], signal.SIGKILL)
        if output.rows == 100:
            seen["later"], seen["sockets"] = engines(), sockets(family()[1:])  # this one may have fetched a model
            kill_second_node()
        write(output, line)

    def stalling(source, skipped, rows, chunks=data._chunks):
        """So that the first attempt has rows left when the node dies, however fast the engines are."""
        for number, chunk in enumerate(chunks(source, skipped, rows)):
            if number == 55:
                time.sleep(3600)
            yield chunk

    monkeypatch.setattr(data, "_chunks", stalling)
    monkeypatch.setattr(Output, "write", watched)
    status, said = batch("in", "out", *GREEDY, "--ray-address", address, "--dp-size", 2, "--max-running-requests", 8)
    assert "127.0.0.1 was lost; going on from row 1" in said and "with 1 engine." in said
    assert status == 0 and "120 rows answered, 1 failed" in said
    [again] = [actor for actor in seen["later"] if actor["NumRestarts"]]
    assert again["ActorID"] == seen["killed"]["ActorID"] and again["Pid"] not in (0, seen["killed"]["Pid"])
    assert len({actor["Address"]["NodeID"] for actor in seen["later"]}) == 2
    assert (tmp_path / "out").read_bytes().startswith(begun)
    assert replies(tmp_path / "out")[:-1] == [(str(n), text) for n, text in enumerate(chats(engine, PROMPTS), 1)]
    assert seen["sockets"] and not beyond_loopback(seen["sockets"])


def test_the_predictor_in_map_batches(tiny, engine, address, tmp_path, monkeypatch):
    import ray

    monkeypatch.chdir(tmp_path)
    (tmp_path / "stray.py").touch()
    with connect.connect(address):
        assert os.environ["RAY_DATA_USAGE_DISABLED"] == "1" and not ray._private.ray_logging.RAY_DEDUP_LOGS
        assert ray.get(ray.remote(lambda: find_spec("stray")).remote()) is None  # in the working folder
        rows = [{"n": n, "prompt": "x" * 5000 if n == 3 else prompt} for n, prompt in enumerate(PROMPTS[:8])]
        answered = ray.data.from_items(rows, override_num_blocks=2).map_batches(
            Predictor,
            fn_constructor_kwargs={"model_path": tiny().folder, "sampling_params": PARAMS, **OPTIONS},
            batch_size=4,
            compute=ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=2),
        )
        rows = sorted(answered.take_all(), key=lambda row: row["n"])
    assert "maximum context length" in rows.pop(3)["error"]
    results = engine.chat([[{"role": "user", "content": row["prompt"]}] for row in rows], PARAMS)
    expected = [(result["text"], result["meta_info"]["finish_reason"]["type"], "") for result in results]
    assert [(row["generated_text"], row["finish_reason"], row["error"]) for row in rows] == expected and len(rows) == 7


def test_the_predictor_takes_messages_or_raw_text(tiny, engine, in_a_thread):
    said, column = [{"role": "user", "content": "hi"}], np.empty(3, object)
    column[:] = np.array(said), "hi", None
    chatting, raw = (
        asyncio.run(
            Predictor(tiny().folder, prompt_column="q", sampling_params=PARAMS, raw=raw, **OPTIONS)({"q": column})
        )
        for raw in (False, True)
    )
    assert chatting["generated_text"] == [*chats(engine, ["hi", "hi"]), ""] and "must be text" in chatting["error"][2]
    assert raw["generated_text"] == ["", engine.generate("hi", PARAMS)["text"], ""]
    assert raw["finish_reason"] == ["", engine.generate("hi", PARAMS)["meta_info"]["finish_reason"]["type"], ""]
    with pytest.raises(plait.ConfigError, match="n must be 1"):
        Predictor(tiny().folder, sampling_params={"n": 2})


def test_the_predictor_embeds(tmp_path, in_a_thread):
    write_encoder(tmp_path, "BertModel")
    predictor = Predictor(tmp_path, **OPTIONS)
    good, bad = asyncio.run(predictor({"prompt": ["a b", None]}))["embedding"]
    with plait.Engine(tmp_path, **OPTIONS) as encoder:
        assert_same(good.copy(), vectors([encoder.encode("a b")])[0])
    assert bad.shape == good.shape and np.isnan(bad).all()
    with pytest.raises(plait.ConfigError, match="prompt_column"):
        asyncio.run(predictor({"text": ["a"]}))


@pytest.mark.parametrize(
    ("options", "dp_size", "expected"),
    [
        ({}, None, (7, 0, 1)),
        ({"tp_size": 2}, None, (3, 0, 2)),
        ({"tp_size": 4}, 1, (1, 0, 4)),
        ({"tp_size": 4}, 2, "room for 1 engines of 4 GPU"),
        ({"tp_size": 7}, None, "room for 0 engines of 7 GPU"),
        ({"device": "cpu"}, None, (2, 8, 0)),
        ({"device": "cpu"}, 5, (5, 4, 0)),
        ({"device": "cpu"}, 25, "room for 24 engines of 1 CPU"),
    ],
)
def test_an_engines_devices_are_on_one_node(options, dp_size, expected):
    nodes, config = [{}, {"CPU": 8.0, "GPU": 4.0}, {"CPU": 16.0, "GPU": 3.0}], EngineConfig(model_path="m", **options)
    if isinstance(expected, str):
        with pytest.raises(plait.ConfigError, match=expected):
            divide_nodes(nodes, config, dp_size)
    else:
        assert divide_nodes(nodes, config, dp_size) == expected


def test_a_job_with_no_node_left_says_so(monkeypatch):
    monkeypatch.setattr(
        "ray.nodes", lambda: [{"Alive": True, "Resources": {}}, {"Alive": False, "Resources": {"CPU": 1}}]
    )
    with pytest.raises(plait.EngineError, match="It was lost, and no other has room"):
        next(data._lines(EngineConfig(model_path="m"), 2, None, 0, "It was lost"))


def test_a_block_that_went_with_its_node_is_not_awaited(monkeypatch):
    nodes = [{"NodeID": name, "NodeManagerAddress": name, "Alive": False} for name in ("other", "own")]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr("ray.wait", lambda blocks, timeout: ([], blocks))
    with pytest.raises(data._NodeLostError, match="at own was lost"):
        data._Watch(nodes[1:]).fetch("block")


def test_an_actor_whose_model_cannot_load_says_why_and_answers_no_row():
    [chunk] = asyncio.run(BatchEngine(EngineConfig(model_path="/no/such/folder"), None)(None)).to_pylist()
    assert chunk["refused"] and "no folder" in chunk["failure"] and not chunk["lines"]


def test_a_temporary_folder_too_long_for_rays_sockets(tmp_path, monkeypatch):
    (parent := tmp_path / ("d" * 46)).mkdir()
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setattr(connect, "gettempdir", lambda: str(parent))
    with pytest.raises(plait.ConfigError, match="set RAY_TMPDIR to a shorter"), connect.private_ray():
        pass
    assert not any(parent.iterdir())


def test_what_a_private_ray_starts_keeps_its_temporary_files_in_rays_folder(monkeypatch):
    def init(*_, _temp_dir, **__):
        assert os.environ["TMPDIR"] == _temp_dir != gettempdir()
        raise ConnectionError("far enough")

    monkeypatch.setattr("ray.init", init)
    with pytest.raises(plait.ConfigError, match="far enough"), connect.connect():
        pass


def test_the_server_does_not_wait_long_for_a_controller_that_is_gone(monkeypatch):
    from ray.exceptions import RayError

    from plait.cluster.local import _end_serve

    client = Mock(shutdown=Mock(side_effect=RayError))
    monkeypatch.setattr("ray.serve.context._get_global_client", lambda: client)
    _end_serve()
    client.shutdown.assert_called_once_with(timeout_s=2)


def test_a_job_shares_this_machine_as_the_server_does(tiny, monkeypatch):
    started, seen = {}, []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(machine, "thread_count", lambda *_, **__: 12)
    monkeypatch.setattr(machine, "version", lambda _: "2.9+cpu")
    monkeypatch.setattr(machine, "connect", lambda **options: nullcontext(started.update(options)))
    monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": 8, "memory": 1 << 26})
    monkeypatch.setattr(data, "_lines", lambda config, *_: seen.append((config, os.environ["OMP_NUM_THREADS"])) or [])
    source = Source(Path("in"), "m", {})
    with pytest.raises(plait.ConfigError, match="/no/model"):
        data.answer_on_ray(None, 3, EngineConfig(model_path="/no/model"), source, 0, print)
    assert not started
    data.answer_on_ray(None, 3, EngineConfig(model_path=str(tiny().folder), tp_size=2), source, 0, print)
    [(config, threads)] = seen
    assert (started["num_cpus"], threads, config.device) == (6, "4", "cpu") and config.max_total_tokens


def test_a_ray_whose_internals_may_differ_is_refused_as_by_the_extra(batch, monkeypatch):
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert extras["optional-dependencies"]["ray"] == [f"ray[data,serve]=={connect.RAY_RELEASE}.*"]
    monkeypatch.setattr(connect, "version", lambda _: "2.610.0")
    status, said = batch("in", "out", "--ray-address", "auto")
    assert status == 1 and "and 2.610.0 is installed" in said and "plait[ray]" in said
