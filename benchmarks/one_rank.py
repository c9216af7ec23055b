"""What one rank of several computes, timed on one GPU with random weights and through `Engine`.

Its collectives return at once, so this is the rate if talking took no time. docs/scaling.md adds that by calculation.

python benchmarks/one_rank.py llama-3.1-70b 4 8 --workloads decode offline prefill
"""

import argparse
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from quantized import print_rates
from torch import Tensor

from plait.bench.run import preset_folder, run_benchmark
from plait.config.blueprint import Blueprint
from plait.runner.device import choose_device

LARGER = {  # than any preset
    "llama-3.1-70b": (
        "llama-3.1-8b",
        {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    )
}


@dataclass(frozen=True)
class FirstRank:
    count: int
    index: int = 0
    capturable: bool = True

    def reduce(self, part: Tensor) -> Tensor:
        return part

    def gather(self, part: Tensor) -> Tensor:
        return part.expand(self.count, *part.shape).contiguous()

    def broadcast(self, own: Tensor) -> Tensor:
        return own

    def least(self, number: int) -> int:
        return number


class NoTeam:
    def __init__(self, blueprint: Blueprint, lose: Any) -> None:
        self._ranks = FirstRank(blueprint.config.tp_size)

    def gather(self, wait: Any) -> FirstRank:
        return self._ranks

    def lead(self, runner: Any) -> Any:
        return runner

    def explains(self, error: Exception) -> bool:
        return False

    def close(self) -> None:
        """It started no process."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", help=f"one of `plait bench`, or {', '.join(LARGER)}")
    parser.add_argument("sizes", nargs="+", type=int)
    parser.add_argument("--workloads", nargs="+", default=["decode"])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    preset, changes = LARGER.get(given.preset, (given.preset, {}))
    first_device = patch("plait.runner.load.rank_device", lambda config, _: choose_device(config.device))
    with preset_folder(preset) as folder, patch("plait.engine.loop.Team", NoTeam), first_device:
        for size in given.sizes:
            options = {"model_path": folder, "load_format": "dummy", "json_model_override_args": changes}
            report = run_benchmark(options | {"tp_size": size}, given.workloads, given.repeats, None)
            print(f"{given.preset}, one rank of {size}, on {report.hardware.name}")
            print_rates(report)


if __name__ == "__main__":
    main()
