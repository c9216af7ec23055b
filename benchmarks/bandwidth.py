"""The share of a CPU's memory bandwidth that one request's decoding reaches, with random weights.

    python benchmarks/bandwidth.py jet-nemotron-2b gemma-4-e2b

A shared host's bandwidth drifts within minutes, so short decodes take turns with measuring it.
"""

import argparse
import statistics
import time

import torch

import plait
from plait.bench.limits import measure_bandwidth
from plait.bench.run import preset_folder
from plait.config.cost import Cost

PROMPT, STEPS = 128, 16


def steps_per_second(engine: plait.Engine) -> float:
    """From the first token on."""
    params = {"max_new_tokens": 1 + STEPS, "temperature": 0, "ignore_eos": True}
    chunks = engine.generate(input_ids=list(range(1000, 1000 + PROMPT)), sampling_params=params, stream=True)
    (began, first), *_, (ended, last) = (
        (time.perf_counter(), chunk["meta_info"]["completion_tokens"]) for chunk in chunks
    )
    return (last - first) / (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    print("| model | tokens/s | GB/s read | bandwidth | share | its range |\n|---|--:|--:|--:|--:|--:|")
    for preset in given.presets:
        options = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True}
        with preset_folder(preset) as folder, plait.Engine(folder, **options) as engine:
            cost = Cost(plait.ModelSpec.from_pretrained(folder))
            steps_per_second(engine)
            rounds = [(steps_per_second(engine), measure_bandwidth(torch.device("cpu"))) for _ in range(given.rounds)]
        size = cost.weight_bytes(1) + cost.state_bytes(PROMPT, PROMPT + STEPS) / STEPS
        rate, bandwidth = map(statistics.median, zip(*rounds, strict=True))
        shares = [own * size / most for own, most in rounds]
        print(
            f"| {preset} | {rate:.1f} | {rate * size / 1e9:.1f} | {bandwidth / 1e9:.1f} "
            f"| {statistics.median(shares):.0%} | {min(shares):.0%} to {max(shares):.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
