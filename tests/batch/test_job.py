"""What `plait batch` answers, against the server, the `openai` package's types and `Engine`."""

import asyncio
import json
from contextlib import closing

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import plait
from plait.batch import job, worker
from plait.batch.rows import Row
from plait.config.engine import EngineConfig
from plait.engine.link import ThreadLink
from plait.engine.streams import Streams
from tests.batch.jobs import GREEDY, chats, read_lines, replies, write_lines
from tests.server.harness import serving
from tests.support.encoders import assert_same, vectors, write_encoder

SAID = [{"role": "user", "content": "Café?"}]
PROMPTS = [f"prompt {number}" for number in range(30)]


def steady(value):
    """Without what differs between two answers to one request."""
    if isinstance(value, dict):
        varying = ("id", "created", "created_at", "completed_at", "cached_tokens")
        return {key: steady(item) for key, item in value.items() if key not in varying}
    return [steady(item) for item in value] if isinstance(value, list) else value


def test_requests_get_the_servers_bodies_in_order(batch, tiny, tmp_path):
    short = {"temperature": 0, "max_tokens": 5}
    asked = [
        ("/v1/chat/completions", {"messages": SAID, "seed": 1, "n": 2, "max_tokens": 40}, ChatCompletion),
        ("/v1/completions", {"prompt": "x", "max_tokens": 5000}, None),
        ("/v1/completions", {"prompt": ["a", "b"], **short}, Completion),
        ("/v1/chat/completions", {"messages": [{"role": "nobody", "content": "x"}]}, None),
        ("/v1/completions", {"prompt": "x", "regex": "(", **short}, None),
        ("/v1/responses", {"input": "hi", "temperature": 0, "max_output_tokens": 5}, Response),
        ("/tokenize", {"prompt": "x"}, None),
    ]
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, (url, body, _) in enumerate(asked)
    ]
    rows += [{"url": "/v1/completion", "body": {}}, {"url": "/v1/completions", "body": {"prompt": "x", "stream": True}}]
    status, said = batch(write_lines(tmp_path / "in", [*rows, 5]), tmp_path / "out")
    assert status == 0 and "4 rows answered, 6 failed. The first is row 2: This model's maximum context" in said
    lines = read_lines(tmp_path / "out")
    assert [line["custom_id"] for line in lines] == [*(f"r{n}" for n in range(7)), "8", "9", "10"]
    assert [line["response"]["status_code"] for line in lines] == [200, 400, 200, 400, 400, 200, 200, 404, 400, 400]
    assert all((line["error"] is None) == (line["response"]["status_code"] == 200) for line in lines)
    assert lines[1]["error"]["code"] == "context_length_exceeded" and "stream" in lines[8]["error"]["message"]
    folder = str(tiny().folder)
    with serving(ThreadLink(), {"served_model_names": (folder,)}, model_path=folder, max_total_tokens=4096) as served:
        for (url, body, kind), line in zip(asked, lines, strict=False):
            assert steady(line["response"]["body"]) == steady(served[1].send(url, **body).json())
            if kind:
                kind.model_validate(line["response"]["body"])


def test_plain_prompts_chat(batch, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_LOGGED_SECONDS", 0)
    rows = [{"key": -n, "text": prompt} for n, prompt in enumerate(PROMPTS)] + [{"key": "m", "text": SAID}]
    flags = "--prompt-column", "text", "--id-column", "key", "--system", "Be brief.", "--max-running-requests", 2
    status, said = batch(write_lines(tmp_path / "in", rows), tmp_path / "out", *GREEDY, *flags)
    assert status == 0 and " 15/31 " in said and "\r" not in said
    texts = chats(engine, [*PROMPTS, "Café?"], opening=[{"role": "system", "content": "Be brief."}])
    assert replies(tmp_path / "out") == [(str(row["key"]), text) for row, text in zip(rows, texts, strict=True)]


def test_raw_prompts_run_to_the_end_of_the_context(batch, engine, tmp_path):
    (tmp_path / "in.csv").write_text("prompt\nabc\n")
    assert batch(tmp_path / "in.csv", tmp_path / "out", "--raw", "--seed", 3, "--context-length", 40)[0] == 0
    [line] = read_lines(tmp_path / "out")
    assert line["response"]["body"]["usage"]["total_tokens"] == 40
    assert (
        line["response"]["body"]["choices"][0]["text"] == engine.generate("abc", {"seed": 3, "max_tokens": 36})["text"]
    )


@pytest.mark.parametrize("architecture", ["BertModel", "BertForSequenceClassification"])
def test_an_encoder_gives_vectors(batch, tmp_path, architecture):
    write_encoder(folder := tmp_path / "model", architecture)
    words = write_lines(tmp_path / "in", ["a b c", "d"]), tmp_path / "out", "--model", folder
    status, said = batch(*words, "--temperature", 0)
    assert status == 1 and "predicts no tokens" in said
    assert batch(*words)[0] == 0
    bodies = [line["response"]["body"] for line in read_lines(tmp_path / "out")]
    if architecture == "BertModel":
        bodies = [CreateEmbeddingResponse.model_validate(body).data[0].model_dump() for body in bodies]
    with plait.Engine(folder, dtype="float32", device="cpu") as encoder:
        assert_same(vectors(bodies), vectors(encoder.encode(["a b c", "d"])))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("prompts out --max-tokens 5000", "maximum context length"),
        ("prompts out --temperature -1", "temperature"),
        ("prompts out --raw --system x", "--system"),
        ("prompts out --id-column key", "has no 'key'"),
        ("requests out --temperature 0", "are for plain prompts"),
        ("prompts out.csv", "JSON Lines"),
        ("prompts .", "not a regular file"),
        ("prompts missing/out", "No such file"),
        ("prompts out --ray-address nowhere", "not a Ray address"),
        ("prompts out --dp-size 2 --device cuda:1", "Ray gives each"),
    ],
)
def test_a_wrong_flag_stops_the_job_and_fails_no_row(batch, tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "prompts", ["x"])
    write_lines(tmp_path / "requests", [{"url": "/tokenize", "body": {"prompt": "x"}}])
    status, said = batch(*line.split())
    assert status == 1 and said.startswith("error: ") and said.count("\n") == 1 and words in said
    assert not any(path.read_bytes() for path in tmp_path.glob("out*"))


def test_a_rows_text_cannot_command_the_terminal(batch, tmp_path):
    rows = [{"url": "/v1/chat/completions", "body": {"messages": SAID, "max_tokens": "\x1b[2J"}}]
    status, said = batch(write_lines(tmp_path / "in", rows), tmp_path / "out")
    assert status == 0 and "[2J" in said and "\x1b" not in said


def test_rows_pass_a_slow_one_while_there_is_room_for_their_lines(tiny, in_a_thread, monkeypatch):
    monkeypatch.setattr(worker, "_HELD_BYTES", 10_000)
    config = EngineConfig(model_path=str(tiny().folder), device="cpu", max_total_tokens=4096, max_running_requests=2)
    loads, written, finish = [], [], Streams.finish

    def rows():
        for number in range(100):
            loads.append(len(asyncio.all_tasks()) - 1)
            body = {"prompt": "x", "max_tokens": 1, "n": 2, "rid": f"r{number}"}
            yield Row(str(number), "", "/v1/completions", json.dumps(body))

    async def slowed(streams, replies):
        await finish(streams, replies)
        turns_alone = 0
        while replies[0].name.startswith("r0") and turns_alone < 100:  # until the job has nothing else to do
            await asyncio.sleep(0)
            turns_alone = turns_alone + 1 if len(asyncio.all_tasks()) == 2 else 0

    monkeypatch.setattr(Streams, "finish", slowed)
    with closing(worker.start_engine(config)) as frontend:
        answering = worker.Worker(frontend, "tiny", {}).answer(rows(), lambda line: written.append((line, len(loads))))
        asyncio.run(answering)
    assert [json.loads(line)["id"] for line, _ in written] == [str(number) for number in range(100)]
    line, read_meanwhile = written[0]
    assert 0 <= read_meanwhile - 10_000 // len(line) <= 6
    assert max(loads) == 3  # with the next, four rows of two samples: four times what the engine runs at once
