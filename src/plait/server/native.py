"""The routes that SGLang calls its own, which take `Engine`'s arguments; and the tokenizer's."""

from typing import Annotated, Any

import msgspec

from plait.engine.calls import generate_call
from plait.engine.encoding import encode_call
from plait.engine.intake import COMMON_KEYWORDS, Intake, parse_options
from plait.engine.reply import Reply, Update
from plait.engine.scoring import rerank_call, score_call
from plait.protocol.errors import RequestError, checked
from plait.server.exchange import Exchange, Plain
from plait.server.http import Json, picked
from plait.text.chat import ChatOptions
from plait.text.tokenizer import MAX_COUNTED

_IGNORED = ("model", "log_metrics", "stream_options")  # which benchmark scripts send
_SHARED = (*COMMON_KEYWORDS, "truncate")


class RerankFields(msgspec.Struct, frozen=True):
    query: str
    documents: list[str]
    top_n: int | None = None
    return_documents: bool = True
    truncate: bool | None = None


class ScoreFields(msgspec.Struct, frozen=True):
    query: str | list[int]
    items: str | list[str | list[int]]
    label_token_ids: list[int] | None = None
    apply_softmax: bool = False
    item_first: bool = False
    truncate: bool | None = None


class TokenizeFields(msgspec.Struct, frozen=True):
    prompt: str | list[str] | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool = True


class DetokenizeFields(msgspec.Struct, frozen=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


class Generation(Exchange):
    def __init__(self, intake: Intake, body: Json, model: str) -> None:
        text, ids, params, stream = (body.pop(key, None) for key in ("text", "input_ids", "sampling_params", "stream"))
        body = {key: body[key] for key in body if key not in _IGNORED}
        self.stream = bool(checked("stream", stream, bool | None, RequestError))
        self._call = generate_call(intake, text, ids, params, body, self.stream)
        self.replies, self._incremental = self._call.replies, intake.config.incremental_streaming_output

    def whole(self) -> Any:
        return self._call.results()

    def events(self, update: Update) -> list[Json]:
        return [self._call.streamed(update, self._incremental)]


def encode(intake: Intake, body: Json, model: str) -> Exchange:
    text, ids, dimensions = (body.pop(key, None) for key in ("text", "input_ids", "dimensions"))
    call = encode_call(intake, text, ids, dimensions, body)
    return Plain(call.queue, call.results)


def rerank(intake: Intake, body: Json, model: str) -> Exchange:
    own, keywords = parse_options(RerankFields, body), picked(body, *_SHARED)
    return Plain(*rerank_call(intake, own.query, own.documents, own.top_n, own.return_documents, keywords))


def rerank_as_vllm(intake: Intake, body: Json, model: str) -> Exchange:
    exchange = rerank(intake, {**body, "top_n": body.get("top_n") or None}, model)  # there, 0 means all

    def entry(index: int, score: float, document: str | None) -> Json:
        return {"index": index, "relevance_score": score, "document": None if document is None else {"text": document}}

    def result() -> Json:
        results = [entry(**ranked) for ranked in exchange.whole()]
        return {"model": model, "results": results, "usage": prompt_usage(exchange.replies)}

    return Plain(exchange.replies, result)


def score(intake: Intake, body: Json, model: str) -> Exchange:
    own = parse_options(ScoreFields, body)
    arguments = own.query, own.items, own.label_token_ids, own.apply_softmax, own.item_first
    replies, result = score_call(intake, *arguments, picked(body, *_SHARED))
    head = {"object": "scoring", "model": model}
    return Plain(replies, lambda: {**head, "scores": result().scores, "usage": prompt_usage(replies)})


def prompt_usage(replies: list[Reply]) -> Json:
    tokens = sum(len(reply.request.prompt) for reply in replies)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def tokenize(intake: Intake, body: Json, model: str) -> Exchange:
    fields = parse_options(TokenizeFields, body)
    if (fields.prompt is None) == (fields.messages is None):
        raise RequestError("Give either a prompt or messages, and not both.")
    if fields.prompt is None:
        batch = [intake.chat.prompt(fields.messages, parse_options(ChatOptions, body), counted=True).ids]
    else:
        texts = [fields.prompt] if isinstance(fields.prompt, str) else fields.prompt
        _check_size(texts, "characters")
        batch = [intake.tokenizer.encode_any(text, fields.add_special_tokens) for text in texts]
    tokens, count = (batch, list(map(len, batch))) if isinstance(fields.prompt, list) else (batch[0], len(batch[0]))
    return Plain([], lambda: {"tokens": tokens, "count": count, "max_model_len": intake.limits.request_tokens})


def detokenize(intake: Intake, body: Json, model: str) -> Exchange:
    fields, backend = parse_options(DetokenizeFields, body), intake.tokenizer.backend
    nested = bool(fields.tokens) and isinstance(fields.tokens[0], list)
    token = Annotated[int, msgspec.Meta(ge=0, lt=intake.known_tokens)]
    batch = checked("tokens", fields.tokens if nested else [fields.tokens], list[list[token]], RequestError)
    _check_size(batch, "tokens")
    texts = backend.decode_batch(batch, skip_special_tokens=fields.skip_special_tokens)
    return Plain([], lambda: dict.fromkeys(("text", "prompt"), texts if nested else texts[0]))


def _check_size(items: list[Any], unit: str) -> None:
    if len(items) + sum(map(len, items)) > MAX_COUNTED:
        raise RequestError(f"This route takes fewer than {MAX_COUNTED:,} {unit} at a time; split them up.")
