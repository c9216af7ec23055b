"""plait bench, on a tiny model."""

import json
import statistics

import pytest

from plait.bench import run
from plait.bench.limits import Hardware
from plait.config.families import all_families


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
    assert counted == pytest.approx([256, run.WORKLOADS["offline"](1).tokens, 4096])


def test_the_agent_workload_reports_what_it_reused(command, tiny, known_hardware):
    model = (
        "--model-path",
        str(tiny("gemma3").folder),
        "--json-model-override-args",
        '{"max_position_embeddings": 8192}',
    )
    status, output, _ = command("bench", *model, "--dtype=float32", "--workload=agent", "--requests=1", "--repeats=1")
    assert status == 0 and output.splitlines()[-1].endswith("100.0% of reusable tokens reused")
