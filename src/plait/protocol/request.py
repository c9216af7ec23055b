"""One sequence to generate, in token ids, and what comes back for it."""

from typing import Literal

import msgspec

from plait.protocol.params import SamplingParams


class LogprobOptions(msgspec.Struct, frozen=True):
    top: int = 0  # alternatives to report at each position
    token_ids: tuple[int, ...] = ()  # tokens to report at each position
    prompt_start: int | None = None  # the prompt's tokens after this position are scored too


class Budget(msgspec.Struct, frozen=True):
    """After so many tokens of a thought, the tokens that close it are forced."""

    tokens: int
    opener: bytes
    closer: bytes
    closing: tuple[int, ...]  # the closer's tokens
    inside: bool  # whether the prompt has opened the thought


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """Already checked: the scheduler trusts every field."""

    key: int  # unique within the engine
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    logprobs: LogprobOptions | None = None
    namespace: str = ""  # requests share cached prefixes only within a namespace
    reusable: int | None = None  # how much of the prompt a next turn would repeat, if not all of it
    opens_turn: bool | None = None  # whether it ends in a user's message and not a tool's; None: unknown
    whole: bool = False  # never cut into chunks and never cached, as attention that looks ahead needs
    pooled: bool = False  # it asks for a vector, and for no tokens
    second_text: int | None = None  # where that begins, in a pair
    embeds: bytes | None = None  # [prompt, width] in float32, in place of the prompt's embeddings; never cached
    priority: int = 0  # higher goes first
    incremental: bool = False  # report the first token and later ones, not only the end
    streamed: bool = False  # someone watches them come, so a pause would show
    interval: int = 1  # tokens that such a later report waits for
    grammar: str | None = None  # in llguidance's Lark
    budget: Budget | None = None

    @property
    def guided(self) -> bool:
        return self.grammar is not None or self.budget is not None


class Logprob(msgspec.Struct, frozen=True, array_like=True):
    """The model's distribution at one position, before any penalty or filter."""

    token: int
    value: float
    top: list[tuple[float, int]]
    chosen: list[tuple[float, int]]  # of LogprobOptions.token_ids


FinishReason = Literal["stop", "length", "abort"]


class Rounds(msgspec.Struct, array_like=True):
    """A request's decode steps so far, and their drafts."""

    count: int = 0
    proposed: int = 0
    accepted: int = 0


class Output(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a request has gained since its previous output."""

    key: int
    tokens: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    cached_tokens: int
    preemptions: int
    finish: FinishReason | None
    rounds: Rounds | None = None  # with a drafter
    vector: bytes = b""  # in float32, if the request is pooled
    waited: float = 0.0  # seconds in the queue, before its first step
    error: str = ""  # why its grammar had to abort it
    fault: str = ""  # or why the engine had to


def aborted(key: int, error: str = "", fault: str = "") -> Output:
    return Output(key, [], [], [], 0, 0, "abort", error=error, fault=fault)


def joined(outputs: list[Output]) -> Output:
    """Of one request, in order."""
    if len(outputs) == 1:
        return outputs[0]
    return msgspec.structs.replace(
        outputs[-1],
        tokens=[token for output in outputs for token in output.tokens],
        logprobs=[entry for output in outputs for entry in output.logprobs],
        prompt_logprobs=[entry for output in outputs for entry in output.prompt_logprobs],
    )
