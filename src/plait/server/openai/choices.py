"""What completions and chat completions share: the envelope around choices, usage, and vLLM's extras."""

import time
import uuid
from typing import Annotated

import msgspec

from plait.engine.intake import COMMON_KEYWORDS, MAX_LOGPROBS, Intake, parse_options
from plait.engine.reply import Reply, Update
from plait.protocol.request import Logprob
from plait.server.exchange import Exchange
from plait.server.http import Json, picked


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Delivery(msgspec.Struct, frozen=True):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    rid: str | None = None
    return_token_ids: bool = False
    prompt_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] | None = None


def ending(reply: Reply) -> Json:
    calls = reply.finish == "stop" and reply.message and reply.message.asks_for_tools
    return {"finish_reason": "tool_calls" if calls else reply.finish, "matched_stop": reply.matched}


class Choices(Exchange):
    id_prefix: str
    whole_object: str
    chunk_object: str
    samples: int  # of each prompt

    def __init__(self, intake: Intake, body: Json, model: str) -> None:
        self._asked = asked = parse_options(Delivery, body)
        self.stream, self.gives_ids, self.tokenizer = asked.stream, asked.return_token_ids, intake.tokenizer
        name = asked.rid or f"{self.id_prefix}-{uuid.uuid4().hex}"
        kind = self.chunk_object if self.stream else self.whole_object
        self._head: Json = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def choice(self, number: int, reply: Reply) -> Json:
        raise NotImplementedError

    def chunks(self, update: Update) -> list[Json]:
        raise NotImplementedError

    def keywords(self, body: Json, alternatives: int | None, scores_prompt: bool) -> Json:
        """For the engine's call. Without a number of `alternatives`, the route wants no log-probabilities."""
        wanted = [count for count in (alternatives, self._asked.prompt_logprobs) if count is not None]
        return picked(body, *COMMON_KEYWORDS) | {
            "rid": self._head["id"],
            "return_logprob": bool(wanted),
            "top_logprobs_num": max(wanted, default=0),
            "logprob_start_len": 0 if scores_prompt or self._asked.prompt_logprobs is not None else -1,
        }

    def extras(self, reply: Reply, first_token: int) -> Json:
        """The prompt's come with a choice's first tokens."""
        extras: Json = {"token_ids": reply.tokens[first_token:]} if self.gives_ids else {}
        if self.gives_ids and not first_token:
            extras["prompt_token_ids"] = reply.request.prompt
        if self._asked.prompt_logprobs is not None and not first_token:
            extras["prompt_logprobs"] = [None, *map(self._ranked, reply.prompt_logprobs)]
        return extras

    def whole(self) -> Json:
        choices = [self.choice(number, reply) for number, reply in enumerate(self.replies)]
        return {**self._head, "choices": choices, "usage": self._usage(self.replies)}

    def events(self, update: Update) -> list[Json]:
        usage = self._usage([update.reply]) if self._asked.stream_options.continuous_usage_stats else None
        return [{**self._head, "choices": [choice], "usage": usage} for choice in self.chunks(update)]

    def closing(self) -> list[Json]:
        wanted = self._asked.stream_options.include_usage
        return [{**self._head, "choices": [], "usage": self._usage(self.replies)}] if wanted else []

    def _usage(self, replies: list[Reply]) -> Json:
        prompt = cached = completion = reasoning = proposed = accepted = 0
        for reply in replies[:: self.samples]:  # a prompt counts once, however many samples it has
            prompt, cached = prompt + len(reply.request.prompt), cached + reply.cached_tokens
        for reply in replies:
            completion, reasoning = completion + len(reply.tokens), reasoning + reply.reasoning_tokens
            if reply.rounds:
                proposed, accepted = proposed + reply.rounds.proposed, accepted + reply.rounds.accepted
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": proposed - accepted}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning, **(drafts if replies[0].rounds else {})},
        }

    def _ranked(self, entry: Logprob) -> Json:
        """The prompt's own token has a rank only if it is among the alternatives."""
        top = entry.top[: self._asked.prompt_logprobs]
        ranks = {token: rank for rank, (_, token) in enumerate(entry.top, 1)}
        return {
            str(token): {"logprob": value, "rank": ranks.get(token), "decoded_token": self.tokenizer.token_text(token)}
            for value, token in [(entry.value, entry.token), *top]
        }
