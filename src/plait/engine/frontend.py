"""A running engine as its callers see it, whether its step loop is in a thread or a process."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any

import msgspec

from plait import __version__
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.engine.calls import Call
from plait.engine.client import Client
from plait.engine.intake import Intake
from plait.engine.link import Link, signals_deferred
from plait.engine.quota import Quota
from plait.engine.reply import Reply, Update
from plait.engine.results import Result
from plait.protocol.errors import EngineError
from plait.protocol.messages import Failed
from plait.protocol.request import Output
from plait.text.tokenizer import Tokenizer, has_tokenizer


class Frontend:
    """Its streams submit their requests when first read, and abort whatever is unfinished when closed."""

    def __init__(self, config: EngineConfig, link: Link, quota: Quota | None = None) -> None:
        self.config = config
        self.client = Client(link)
        try:
            self._blueprint = draw_up(config)
            source, self.spec = self._blueprint.target.source, self._blueprint.target.spec
            # Random weights need only config.json.
            ids_only = config.skip_tokenizer_init or (config.load_format == "dummy" and not has_tokenizer(source))
            tokenizer = None if ids_only else Tokenizer(source, self.spec.context_length, self.spec.kin.needs_bos)
            with signals_deferred():
                link.start(self._blueprint, self.client.deliver)
            self.ready = self.client.ready.result()
        except BaseException:
            self.client.close()
            raise
        self.intake = Intake(self.spec, self.ready.limits, tokenizer, self.client.keys, quota)

    def info(self) -> dict[str, Any]:
        spec, limits, memory = self.spec, self.ready.limits, self._blueprint.memory
        asked = self.config.max_total_tokens
        slabs = memory.slabs_to_hold(asked, limits.step_tokens) if asked else limits.slabs
        info = msgspec.structs.asdict(self.config) | {
            "model_impl": "transformers" if self._blueprint.target.fallback else "native",
            "is_embedding": spec.task != "generate",
            "dtype": spec.dtype,
            "device": self.ready.device,
            "context_length": spec.context_length,
            "max_running_requests": limits.rows,
            "chunked_prefill_size": limits.step_tokens,
            "max_total_num_tokens": memory.tokens_held(slabs, limits.step_tokens) if memory.groups else 0,
            "version": __version__,
        }
        if speculation := self._blueprint.speculation:
            drafts, drafter = speculation.drafts, self._blueprint.drafter
            info["speculative_algorithm"] = speculation.algorithm
            info["speculative_draft_model_path"] = drafter.source.name if drafter else None
            info["speculative_num_steps"] = None if drafts.adaptive else drafts.depth
            info["speculative_num_draft_tokens"] = 1 + drafts.most
            info["speculative_eagle_topk"] = drafts.branches
        return info

    def stream(self, replies: list[Reply]) -> Generator[Update, None, None]:
        queue, unfinished = SimpleQueue[Output | Failed](), _by_key(replies)
        try:
            self.client.submit([reply.request for reply in replies], queue.put)
            while unfinished:
                if update := self._apply(queue.get(), unfinished):
                    yield update
        finally:
            self.client.abort(unfinished)

    async def async_stream(self, replies: list[Reply]) -> AsyncGenerator[Update, None]:
        loop, queue, unfinished = asyncio.get_running_loop(), asyncio.Queue[Output | Failed](), _by_key(replies)

        def sink(item: Output | Failed) -> None:
            with suppress(RuntimeError):  # the caller's event loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, item)

        try:
            self.client.submit([reply.request for reply in replies], sink)
            while unfinished:
                if update := self._apply(await queue.get(), unfinished):
                    yield update
        finally:
            self.client.abort(unfinished)

    async def async_results(self, call: Call) -> AsyncGenerator[Result, None]:
        async with aclosing(self.async_stream(call.replies)) as updates:
            async for update in updates:
                yield call.streamed(update, self.config.incremental_streaming_output)

    async def finish(self, replies: list[Reply]) -> None:
        async for _ in self.async_stream(replies):
            pass

    def _apply(self, item: Output | Failed, unfinished: dict[int, tuple[int, Reply]]) -> Update | None:
        if isinstance(item, Failed):
            raise EngineError(item.message)
        if item.key not in unfinished:  # it ran on past a stop string
            return None
        index, reply = unfinished[item.key]
        first_token = len(reply.tokens)
        text = reply.update(item)
        if reply.finish:
            del unfinished[item.key]
            self.client.abort([item.key])
        return Update(index, reply, text, first_token)


def _by_key(replies: list[Reply]) -> dict[int, tuple[int, Reply]]:
    return {reply.request.key: (index, reply) for index, reply in enumerate(replies)}
