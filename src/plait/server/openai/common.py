"""What completions and chat completions share: usage, and the envelope around choices."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from fastapi import Request, Response

from plait.engine.frontend import Frontend
from plait.engine.reply import Reply, Update
from plait.server.http import EventStream, reply_when_done
from plait.server.openai.fields import Delivery, Json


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


def ending(reply: Reply) -> Json:
    return {"finish_reason": reply.finish, "matched_stop": reply.matched}


async def respond(frontend: Frontend, request: Request, model_name: str, choices: Choices) -> Response:
    frontend.client.check()
    name = choices.delivery.rid or f"{choices.id_prefix}-{uuid.uuid4().hex}"
    head = {"id": name, "created": int(time.time()), "model": model_name}
    if choices.delivery.stream:
        return EventStream(_chunks(frontend, {**head, "object": choices.chunk_object}, choices))
    return await reply_when_done(request, frontend.finish(choices.replies), lambda: _whole(head, choices))


def _whole(head: Json, choices: Choices) -> Json:
    written = [choices.whole(index, reply) for index, reply in enumerate(choices.replies)]
    return {**head, "object": choices.whole_object, "choices": written, "usage": _usage(choices)}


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
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
