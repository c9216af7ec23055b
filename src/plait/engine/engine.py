"""plait as a library."""

import asyncio
import os
import sys
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Self

from plait.config.engine import EngineConfig
from plait.engine.calls import TRAINERS_CALLS, chat_call, generate_call, refuse_training
from plait.engine.encoding import encode_call
from plait.engine.frontend import Frontend
from plait.engine.link import ThreadLink
from plait.engine.reply import Reply
from plait.engine.results import Call, FlushResult, Result
from plait.engine.scoring import Scores, rerank_call, score_call

Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Ids = Sequence[int] | Sequence[Sequence[int]] | None
Texts = str | Sequence[str] | Sequence[Sequence[str]] | None
Message = Mapping[str, Any]


class Engine:
    """A model, loaded in the calling process. Calls from several threads or coroutines share batches.

    The options, the keywords of each call and the results are described in docs/library.md.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._frontend = Frontend(EngineConfig.parse({"model_path": model_path, **options}), ThreadLink())
        self._close = weakref.finalize(self, self._frontend.close)
        self._streams = self._frontend.streams

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Params = None,
        input_ids: Ids = None,
        *,
        stream: bool = False,
        **keywords: Any,
    ) -> Any:
        """One prompt gives a result and a list gives a list; with `stream`, an iterator of results as they grow."""
        call = generate_call(self._frontend.intake, prompt, input_ids, sampling_params, keywords, stream)
        return self._answer(call, stream)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        stream: bool = False,
        **keywords: Any,
    ) -> Any:
        """`generate` for one conversation or a list of them, with the model's template and sampling defaults.

        A finished result also has the `message`, with its reasoning and tool calls apart.
        """
        call = chat_call(self._frontend.intake, messages, sampling_params, {**keywords, "tools": tools}, stream)
        return self._answer(call, stream)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Params = None,
        input_ids: Ids = None,
        *,
        stream: bool = False,
        **keywords: Any,
    ) -> Any:
        """`generate` for coroutines; with `stream`, the awaited value is an asynchronous iterator."""
        intake = self._frontend.intake
        call = await asyncio.to_thread(generate_call, intake, prompt, input_ids, sampling_params, keywords, stream)
        if stream:
            await self._streams.async_vet(call.replies)
            return self._async_stream(call)
        await self._streams.finish(call.replies)
        return call.results()

    def encode(
        self, prompt: Texts = None, dimensions: int | None = None, input_ids: Ids = None, **keywords: Any
    ) -> Any:
        """An embedding, or a classifier's logits, for one prompt; a list of them for a list of texts or of pairs."""
        call = encode_call(self._frontend.intake, prompt, input_ids, dimensions, keywords)
        self._wait(call.queue, "Encoding")
        return call.results()

    async def async_encode(
        self, prompt: Texts = None, dimensions: int | None = None, input_ids: Ids = None, **keywords: Any
    ) -> Any:
        """`encode` for coroutines."""
        call = await asyncio.to_thread(encode_call, self._frontend.intake, prompt, input_ids, dimensions, keywords)
        await self._streams.finish(call.queue)
        return call.results()

    def score(
        self,
        query: str | Sequence[int],
        items: Sequence[str] | Sequence[Sequence[int]],
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **keywords: Any,
    ) -> Scores:
        """For each item after the query: each label's probability as the next token, or a classifier's logits."""
        intake = self._frontend.intake
        replies, result = score_call(intake, query, items, label_token_ids, apply_softmax, item_first, keywords)
        self._wait(replies, "Scoring")
        return result()

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        top_n: int | None = None,
        return_documents: bool = True,
        **keywords: Any,
    ) -> list[Result]:
        """The documents by how well they answer the query, best first."""
        replies, result = rerank_call(self._frontend.intake, query, documents, top_n, return_documents, keywords)
        self._wait(replies, "Reranking")
        return result()

    def flush_cache(self) -> FlushResult:
        """Empties the prefix cache. While requests run it does nothing, and the result is false."""
        return FlushResult(self._frontend.client.flush_cache())

    def get_server_info(self) -> dict[str, Any]:
        """The settings in force, with every default resolved."""
        return self._frontend.info()

    def get_model_info(self) -> dict[str, Any]:
        return self._frontend.model_info()

    def __getattr__(self, name: str) -> Any:
        if name not in TRAINERS_CALLS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda *arguments, **keywords: refuse_training(name)

    def shutdown(self) -> None:
        """Ends all requests with an error and frees the device's memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _answer(self, call: Call, stream: bool) -> Any:
        self._streams.vet(call.replies)
        if stream:
            return self._stream(call)
        self._wait(call.replies, "Generating")
        return call.results()

    def _wait(self, replies: list[Reply], doing: str) -> None:
        with closing(self._streams.updates(replies)) as updates:
            finished = (update for update in updates if update.reply.finish)
            if len(replies) > 1 and sys.stderr is not None and sys.stderr.isatty():
                from tqdm import tqdm

                finished = tqdm(finished, doing, len(replies), mininterval=0.5)
            for _ in finished:
                pass

    def _stream(self, call: Call) -> Iterator[Result]:
        with closing(self._streams.updates(call.replies)) as updates:
            for update in updates:
                yield call.streamed(update, self._frontend.config.incremental_streaming_output)

    async def _async_stream(self, call: Call) -> AsyncIterator[Result]:
        """Holds on to the engine, which shuts down once nothing refers to it."""
        async with aclosing(self._streams.async_updates(call.replies, merged=False)) as batches:
            async for updates in batches:
                for update in updates:
                    yield call.streamed(update, self._frontend.config.incremental_streaming_output)
