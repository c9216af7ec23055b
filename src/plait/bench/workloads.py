"""The three standard workloads. Token ids go in and out, and no request stops early."""

import random
from dataclasses import dataclass

_IDS = 10_001


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    outputs: list[int]
    temperature: float
    counts_prompts: bool = False  # its rate is of prompt tokens, not of output tokens

    @property
    def tokens(self) -> int:
        return sum(map(len, self.prompts)) if self.counts_prompts else sum(self.outputs)

    def fresh_prompts(self, repeat: int, vocabulary: int) -> list[list[int]]:
        return [[(token + repeat) % vocabulary for token in prompt] for prompt in self.prompts]


def decode(requests: int | None) -> Workload:
    """One request: 128 tokens in, 256 out."""
    return Workload("decode", _prompts(1, 128), [256], temperature=0.0)


def offline(requests: int | None) -> Workload:
    """nano-vllm's benchmark: 256 requests at once, with 100 to 1,024 tokens each way."""
    draw, count = random.Random(0), requests or 256
    prompts = [[draw.randrange(_IDS) for _ in range(draw.randint(100, 1024))] for _ in range(count)]
    return Workload("offline", prompts, [draw.randint(100, 1024) for _ in range(count)], temperature=0.6)


def prefill(requests: int | None) -> Workload:
    """Eight prompts of 4,096 tokens, and one token out for each."""
    count = requests or 8
    return Workload("prefill", _prompts(count, 4096), [1] * count, temperature=0.0, counts_prompts=True)


WORKLOADS = {"decode": decode, "offline": offline, "prefill": prefill}


def _prompts(count: int, length: int) -> list[list[int]]:
    draw = random.Random(1)
    return [[draw.randrange(_IDS) for _ in range(length)] for _ in range(count)]
