"""One sequence to generate, in token ids, and what comes back for it."""

from typing import Literal

import msgspec

from plait.protocol.params import SamplingParams


class LogprobOptions(msgspec.Struct, frozen=True):
    top: int = 0  # alternatives to report at each position
    token_ids: tuple[int, ...] = ()  # tokens to report at each position
    prompt_start: int | None = None  # the prompt's tokens after this position are scored too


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
    incremental: bool = False  # report after every step, not only at the end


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


class Output(msgspec.Struct, frozen=True, array_like=True):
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
