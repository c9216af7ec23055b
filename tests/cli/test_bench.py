"""plait bench, on a tiny model and against a mock server."""

import json
import statistics
import subprocess
import sys

import pytest

from plait.bench import run
from plait.bench.limits import Hardware
from plait.bench.workloads import offline
from plait.config.families import all_families
from tests.bench.mock import Mock


@pytest.fixture
def known_hardware(monkeypatch):
    monkeypatch.setattr(run, "measure_hardware", lambda *_: Hardware("a test bench", 1e10, 1e11))


def test_a_table_on_measured_hardware(command):
    status, output, errors = command("bench", "MODEL", "--device", "cpu", "--workload", "decode", "--repeats", "1")
    title, heading, row = output.splitlines()
    assert (status, errors) == (0, "") and "in float32 on CPU" in title and "tokens/s" in heading
    name, rate, limit, share = row.replace(",", "").split()
    assert name == "decode" and float(share[:-1]) == pytest.approx(100 * float(rate) / float(limit), abs=0.6)


def test_every_workload_on_a_preset(command, tiny, monkeypatch, known_hardware):
    shape = json.loads((tiny().folder / "config.json").read_text())
    small = shape | {"max_position_embeddings": 8192, "num_hidden_layers": 1, "dtype": "float32"}
    monkeypatch.setitem(all_families()["llama"].presets, "small", small)
    status, output, _ = command("bench", "--preset=small", "--dtype=float32", "--requests=1", "--repeats=2", "--json")
    report = json.loads(output)
    assert (status, report["model"], report["hardware"]["name"]) == (0, "small", "a test bench")
    rows = report["measurements"]
    assert [(row["workload"], len(row["seconds"])) for row in rows] == [("decode", 2), ("offline", 2), ("prefill", 2)]
    counted = [row["tokens_per_second"] * statistics.median(row["seconds"]) for row in rows]
    assert counted == pytest.approx([256, offline(1).tokens, 4096])


def test_the_agent_workload_reports_what_it_reused(command, tiny, known_hardware):
    model = (
        "--model-path",
        str(tiny("gemma3").folder),
        "--json-model-override-args",
        '{"max_position_embeddings": 8192}',
    )
    status, output, _ = command("bench", *model, "--dtype=float32", "--workload=agent", "--requests=1", "--repeats=1")
    assert status == 0 and output.splitlines()[-1].endswith("100.0% of reusable tokens reused")


SHORT = ("--requests=4", "--prompt-tokens=10", "--output-tokens=3")


def test_a_sweep_as_json_needs_no_torch_and_no_server_stack():
    script = "import sys, plait.cli.main; plait.cli.main.run(sys.argv[1:]); print(*sys.modules)"
    with Mock(key="secret") as mock:
        flags = [f"--url={mock.url}", "--api-key=secret", "--served-model-name=second", '--extra-body={"top_k": 5}']
        sweep = ["--concurrency=1,2", "--request-rate=500", "--request-rate=1000", "--json"]
        output = subprocess.check_output([sys.executable, "-c", script, "bench", *flags, *sweep, *SHORT], text=True)
    report, modules = output.splitlines()
    points = [(point["concurrency"], point["rate"], point["output_tokens"]) for point in json.loads(report)["points"]]
    assert points == [(1, 500, 12), (1, 1000, 12), (2, 500, 12), (2, 1000, 12)] and "secret" not in report
    assert [(body["model"], body["top_k"]) for body in mock.bodies] == [("second", 5)] * (1 + 16)
    assert not {"torch", "starlette", "tokenizers", "transformers", "matplotlib"} & set(modules.split())


def test_a_table_and_a_plot_show_failures(command, tmp_path):
    with Mock(faults={2: 503}) as mock:
        status, output, errors = command(
            "bench", "--url", mock.url, "--concurrency=1,4", *SHORT, "--plot", tmp_path / "sweep.svg"
        )
    title, _, _, first, cause, *rest = output.splitlines()
    assert title == f"first at {mock.url}" and cause.strip() == "1 failed: HTTP 503: The queue is full."
    assert first.split()[:5] == ["sized", "1", "-", "3", "1"] and first.split()[6] == "50%"
    assert [line.split()[:5] for line in rest if line.startswith("sized")] == [["sized", "4", "-", "4", "0"]]
    assert status == 1 and "1 of the requests failed" in errors
    assert all(words in (tmp_path / "sweep.svg").read_text() for words in ("1 failed", "first token", "concurrency"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("URL --dtype float32", "--dtype is for a model that this command loads"),
        ("URL --repeats 2", "--repeats is for"),
        ("MODEL --concurrency 2", "give --url too"),
        ("URL --concurrency 1,x", "--concurrency cannot be '1,x'"),
        ("URL --concurrency 17 --workload agent", "raise --requests"),
        ("URL --request-rate 0", "above 0"),
        ("URL --timeout 0", "above 0"),
        ("URL --prompt-tokens 9-3", "a range such as"),
        ("URL --output-tokens 3 --workload agent", "lengths of its own"),
        ("URL --workload agents", "did you mean 'agent'"),
        ("URL --extra-body []", "a JSON object"),
        ("URL --api-key é", "--api-key holds"),
        ("URL --plot sweep.pgn", "did you mean"),
        ("URL --plot no/such/folder.png", "a folder that exists"),
        ("URL --api-key wrong", "HTTP 401: Wrong key"),
        ("--url 127.0.0.1", "such as http://"),
    ],
)
def test_a_slip_is_refused_before_any_load(command, line, words):
    with Mock() as mock:
        status, output, errors = command("bench", *line.replace("URL", f"--url {mock.url}").split())
    assert (status, output, mock.bodies) == (1, "", []) and words in errors


def test_a_workload_past_the_served_context_is_refused_before_any_runs(command, tiny):
    status, _, errors = command("bench", "--model-path", tiny("phi3-longrope").folder, "--workload=offline")
    assert status == 1 and "allow 1024; raise --context-length" in errors


def test_a_plot_is_refused_without_matplotlib(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with Mock() as mock:
        status, _, errors = command("bench", "--url", mock.url, "--plot", "sweep.png")
    assert (status, mock.bodies) == (1, []) and "needs matplotlib" in errors
