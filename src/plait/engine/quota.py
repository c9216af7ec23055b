"""The most that one call may ask of an engine that others share: a short request can ask for huge results."""

from collections import Counter
from collections.abc import Mapping

from plait.protocol.errors import RequestError
from plait.protocol.request import Request

Quota = Mapping[str, int]

SERVER_QUEUE = 16_384  # samples that may wait, unless max_queued_requests says otherwise
SERVER_QUOTA: Quota = {
    "samples": 16_384,
    "prompt tokens": 16_000_000,
    "characters in pairs of query and item": 32_000_000,  # as many as a body holds
    "numbers in input_embeds": 64_000_000,
    "characters of grammars": 64_000_000,
    "entries of logit_bias and stop_token_ids": 4_000_000,
    "log-probabilities": 3_000_000,  # a context of 128K with 20 alternatives fits
}


def charge(spent: Counter[str], request: Request, quota: Quota) -> None:
    """Adds all `n` samples of a prompt to what its call has asked for."""
    samples, prompt = request.params.n, len(request.prompt)
    spent["samples"] += samples
    spent["prompt tokens"] += samples * prompt
    spent["numbers in input_embeds"] += samples * len(request.embeds or b"") // 4
    spent["characters of grammars"] += samples * len(request.grammar or "")
    entries = len(request.params.logit_bias) + len(request.params.stop_token_ids)
    spent["entries of logit_bias and stop_token_ids"] += samples * entries
    if options := request.logprobs:
        positions = request.max_tokens + (0 if options.prompt_start is None else prompt - options.prompt_start)
        spent["log-probabilities"] += samples * positions * (1 + options.top + len(options.token_ids))
    for what in quota:
        within(spent[what], what, quota)


def within(count: int, what: str, quota: Quota) -> None:
    if count > quota[what]:
        raise RequestError(
            f"A request may have at most {quota[what]:,} {what}, counting all n samples of every prompt; "
            "split it up, or lower n, max_tokens or the number of alternatives."
        )
