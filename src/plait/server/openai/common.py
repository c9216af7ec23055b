"""What completions and chat completions share: sampling fields, usage, and the envelope around choices."""

import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Protocol

import msgspec
from fastapi import Request, Response

from plait.engine.frontend import Frontend
from plait.engine.reply import Reply, Update
from plait.protocol.errors import RequestError
from plait.server.http import EventStream, json_response, until_hang_up

Json = dict[str, Any]

_SAMPLING_FIELDS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop", "stop_regex", "stop_token_ids", "ignore_eos", "no_stop_trim", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens", "json_schema", "regex", "ebnf"),
)
# Fields that would change the answer, so that ignoring them like unknown ones would mislead; with harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "best_of": (1,),
    **dict.fromkeys(("tools", "functions", "suffix", "reasoning_effort", "prompt_logprobs", "return_token_ids"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Delivery(msgspec.Struct, frozen=True):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Choices(Protocol):
    """A checked request to one of the two routes, which knows how to write its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    delivery: Delivery
    replies: list[Reply]
    samples: int  # of each prompt

    def whole(self, index: int, reply: Reply) -> Json: ...

    def chunks(self, update: Update) -> list[Json]: ...


def sampling_params(body: Mapping[str, Any], max_tokens: Any) -> Json:
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) and body[name] not in harmless:
            raise RequestError(f"{name} is not supported; leave it out.")
    return {name: body[name] for name in _SAMPLING_FIELDS if name in body} | {"max_tokens": max_tokens}


def request_keywords(body: Mapping[str, Any]) -> Json:
    return {name: body.get(name) for name in ("rid", "priority", "cache_salt")}


def ending(reply: Reply) -> Json:
    return {"finish_reason": reply.finish, "matched_stop": reply.matched}


async def respond(frontend: Frontend, request: Request, model_name: str, choices: Choices) -> Response:
    frontend.client.check()
    head = {"id": f"{choices.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
    if choices.delivery.stream:
        return EventStream(_chunks(frontend, {**head, "object": choices.chunk_object}, choices))
    await until_hang_up(request.receive, frontend.finish(choices.replies))
    written = [choices.whole(index, reply) for index, reply in enumerate(choices.replies)]
    return json_response({**head, "object": choices.whole_object, "choices": written, "usage": _usage(choices)})


async def _chunks(frontend: Frontend, head: Json, choices: Choices) -> AsyncGenerator[Json, None]:
    options = choices.delivery.stream_options
    async with aclosing(frontend.async_stream(choices.replies)) as updates:
        async for update in updates:
            for choice in choices.chunks(update):
                usage = _usage(choices) if options.continuous_usage_stats else None
                yield {**head, "choices": [choice], "usage": usage}
    if options.include_usage:
        yield {**head, "choices": [], "usage": _usage(choices)}


def _usage(choices: Choices) -> Json:
    firsts = choices.replies[:: choices.samples]  # a prompt counts once, however many samples it has
    prompt = sum(len(reply.request.prompt) for reply in firsts)
    completion = sum(len(reply.tokens) for reply in choices.replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)},
    }
