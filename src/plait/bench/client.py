"""One streamed completion from an OpenAI-compatible server, with the time at which each chunk came."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from plait.bench.workloads import VOCABULARY
from plait.protocol.errors import PlaitError, cause_of


@dataclass(frozen=True)
class Target:
    url: str  # with or without /v1
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None  # by default, the first that the server lists
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # laid over each request; None removes a field
    timeout: float = 600  # seconds for one whole request
    vocabulary: int = VOCABULARY  # prompts use the ids below this


@dataclass(frozen=True)
class Completion:
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    token_ids: list[int]  # empty unless they were asked for, and the server gives them
    chunks: list[tuple[float, float]]  # seconds after sending, and how many tokens came then
    seconds: float


class Failure(PlaitError):
    """A request got no whole reply."""


class TimedOut(Failure):
    """The server is stuck, or far behind."""


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Client:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._root = target.url.rstrip("/").removesuffix("/v1") + "/v1"
        key = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the default would hold back all but 100 streams
            headers={"Content-Type": "application/json", **key},
            timeout=aiohttp.ClientTimeout(total=target.timeout),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        async with self._request("GET", "/models") as response:
            models = msgspec.json.decode(await response.read(), type=_Models).data
        if not models:
            raise Failure("the server lists no model")
        return models[0].id

    async def complete(self, fields: Mapping[str, Any]) -> Completion:
        streaming = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        body = {**fields, **streaming, **self._target.extra_body}
        data = msgspec.json.encode({name: value for name, value in body.items() if value is not None})
        sent = time.perf_counter()
        async with self._request("POST", "/completions", data) as response:
            return await _read(response, sent)

    @asynccontextmanager
    async def _request(self, verb: str, route: str, data: bytes | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(verb, self._root + route, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    raise Failure(f"HTTP {response.status}: {_message(await response.read()) or response.reason}")
                yield response
        except TimeoutError:
            raise TimedOut(f"no whole reply within the timeout of {self._target.timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise Failure(f"the connection failed: {cause_of(error)}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Failure(f"the reply is not in OpenAI's format: {cause_of(error)}") from None


async def _read(response: aiohttp.ClientResponse, sent: float) -> Completion:
    chunks: list[tuple[float, float]] = []
    token_ids: list[int] = []
    usage, counted, finished, rest = None, 0, False, b""
    async for data in response.content.iter_any():
        now = time.perf_counter() - sent
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = _decode_chunk(line[5:])
            if chunk.error is not None:
                raise Failure(f"an error in the stream: {_message(line[5:])}")
            usage = chunk.usage or usage
            for choice in chunk.choices:
                finished = finished or choice.finish_reason is not None
                token_ids += choice.token_ids or ()
                if chunk.usage:
                    new = chunk.usage.completion_tokens - counted
                else:  # a reply of special tokens alone has no text, and shows only by its end
                    new = int(bool(choice.text or choice.token_ids or (finished and not chunks)))
                if new > 0:
                    chunks.append((now, new))
                    counted += new
    if not finished:
        raise Failure("the stream ended with no finish_reason")
    if usage is None:
        raise Failure("the stream held no usage, so its tokens cannot be counted")
    # Where only the total is known, the chunks share it evenly.
    chunks = [(seconds, count * usage.completion_tokens / counted) for seconds, count in chunks]
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return Completion(usage.prompt_tokens, usage.completion_tokens, cached, token_ids, chunks, now)


def _message(data: bytes) -> str:
    """Of an error, in whichever shape the server gave it."""
    try:
        body = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        body = data.decode(errors="replace")
    for name in ("error", "message"):
        body = body.get(name, body) if isinstance(body, dict) else body
    return " ".join(str(body).split())[:300]
