"""The standard workloads. Token ids go in and out, and no request stops early."""

import random
from dataclasses import dataclass, replace

from plait.protocol.errors import ConfigError, unknown_name

VOCABULARY = 10_001


@dataclass(frozen=True)
class Turn:
    """Requests that are submitted together. Each prompt is its conversation so far, replies too, and then its text."""

    texts: list[list[int]]
    outputs: list[int]


@dataclass(frozen=True)
class Workload:
    name: str
    turns: list[Turn]
    temperature: float
    counts_prompts: bool = False  # its rate is of prompt tokens, not of output tokens
    shared: int = 0  # tokens that every conversation opens with

    @property
    def tokens(self) -> int:
        return sum(sum(map(len, turn.texts) if self.counts_prompts else turn.outputs) for turn in self.turns)

    @property
    def longest(self) -> int:
        sizes = ([len(text) + output for text, output in zip(t.texts, t.outputs, strict=True)] for t in self.turns)
        return max(map(sum, zip(*sizes, strict=True)))

    def fresh_turns(self, repeat: int, vocabulary: int) -> list[Turn]:
        return [
            Turn([[(token + repeat) % vocabulary for token in text] for text in turn.texts], turn.outputs)
            for turn in self.turns
        ]


def decode(requests: int | None) -> Workload:
    """One request: 128 tokens in, 256 out."""
    return Workload("decode", [Turn(_texts(1, 128), [256])], temperature=0.0)


def offline(requests: int | None) -> Workload:
    """nano-vllm's benchmark: 256 requests at once, with 100 to 1,024 tokens each way."""
    return replace(sized(requests, (100, 1024), (100, 1024)), name="offline")


def sized(requests: int | None, prompt: tuple[int, int], output: tuple[int, int]) -> Workload:
    """Each length is drawn from its range, ends included."""
    draw, count = random.Random(0), requests or 256
    texts = [_text(draw, draw.randint(*prompt)) for _ in range(count)]
    return Workload("sized", [Turn(texts, [draw.randint(*output) for _ in range(count)])], temperature=0.6)


def prefill(requests: int | None) -> Workload:
    """Eight prompts of 4,096 tokens, and one token out for each."""
    count = requests or 8
    return Workload("prefill", [Turn(_texts(count, 4096), [1] * count)], temperature=0.0, counts_prompts=True)


def agent(requests: int | None) -> Workload:
    """Sixteen conversations of eight turns after one system prompt. A turn brings 200 to 600 tokens and gets 64."""
    draw, count = random.Random(2), requests or 16
    system = _text(draw, 1500)
    turns = [
        Turn([opening + _text(draw, draw.randint(200, 600)) for _ in range(count)], [64] * count)
        for opening in (system, *[[]] * 7)
    ]
    return Workload("agent", turns, temperature=0.6, shared=len(system))


WORKLOADS = {"decode": decode, "offline": offline, "prefill": prefill, "agent": agent}
USUAL = ("decode", "offline", "prefill")


def named_workload(name: str, requests: int | None) -> Workload:
    if name not in WORKLOADS:
        raise ConfigError(unknown_name("workload", name, WORKLOADS))
    return WORKLOADS[name](requests)


def _texts(count: int, length: int) -> list[list[int]]:
    draw = random.Random(1)
    return [_text(draw, length) for _ in range(count)]


def _text(draw: random.Random, length: int) -> list[int]:
    return [draw.randrange(VOCABULARY) for _ in range(length)]
