"""The routes in OpenAPI, with bodies taken from the types that check them."""

from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.routing import Route

from plait import __version__
from plait.engine.intake import COMMON_KEYWORDS, CallOptions
from plait.protocol.params import ALIASES, GRAMMARS, SamplingParams
from plait.server import native
from plait.server.anthropic import messages, request
from plait.server.errors import is_anthropic
from plait.server.http import Json
from plait.server.openai import chat, choices, completions, embeddings, fields, responses
from plait.server.operations import Abort
from plait.text.chat import ChatOptions

_TYPES: dict[str, Any] = {
    field.name: field.type
    for kind in (SamplingParams, CallOptions, ChatOptions)
    for field in msgspec.structs.fields(kind)
}
_TYPES |= {alias: _TYPES[name] for alias, name in (ALIASES | {"max_completion_tokens": "max_new_tokens"}).items()}
_TYPES |= {"text": str | list[str], "input_ids": list[int | list[int]], "input_embeds": list[Any], "stream": bool}
_TYPES |= {"sampling_params": SamplingParams | list[SamplingParams], "dimensions": int, "truncate": bool}
_TYPES |= {"stop": str | _TYPES["stop"], "response_format": Json}

_SAMPLED = (*COMMON_KEYWORDS, *fields.SAMPLING, *(name for name in GRAMMARS if name != "choice"))
_CHOICES = (choices.Delivery, *_SAMPLED, "n", "max_tokens", "max_completion_tokens", "response_format")
_PROMPT = ("text", "input_ids", "input_embeds")
_HELLO = [{"role": "user", "content": "Hello"}]
_RERANK = {"query": "Rain?", "documents": ["Wet.", "Dry."]}, native.RerankFields, *COMMON_KEYWORDS
_TOKENIZE = {"prompt": "Hello"}, native.TokenizeFields, ChatOptions
_DETOKENIZE = {"tokens": [1, 2]}, native.DetokenizeFields
# An example, and then the fields: all of a type's, or one of `_TYPES` by its name.
_BODIES: dict[str, tuple[Any, ...]] = {
    "/v1/chat/completions": ({"messages": _HELLO, "max_tokens": 8}, chat.ChatFields, ChatOptions, *_CHOICES),
    "/v1/completions": ({"prompt": "One, two,"}, completions.CompletionFields, *_CHOICES),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": 8}, responses.ResponseFields, *_SAMPLED),
    "/v1/embeddings": ({"input": "Hello"}, embeddings.EmbeddingFields, *COMMON_KEYWORDS),
    "/v1/messages": (
        {"messages": _HELLO, "max_tokens": 8},
        request.Asked,
        messages.Ending,
        *messages.SAMPLING,
        *COMMON_KEYWORDS,
    ),
    "/v1/messages/count_tokens": ({"messages": _HELLO}, request.Asked),
    "/generate": ({"text": "One, two,"}, *_PROMPT, "sampling_params", "stream", CallOptions),
    "/encode": ({"text": "Hello"}, *_PROMPT, "dimensions", "truncate", "rid", *COMMON_KEYWORDS),
    "/v1/score": (
        {"query": "Rain?", "items": [" It"], "label_token_ids": [1, 2]},
        native.ScoreFields,
        *COMMON_KEYWORDS,
    ),
    "/abort_request": ({"rid": "mine"}, Abort),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _RERANK),
    **dict.fromkeys(("/tokenize", "/v1/tokenize"), _TOKENIZE),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), _DETOKENIZE),
}


def description(routes: Iterable[Route]) -> Json:
    kinds = [_body_type(path, sources) for path, (_, *sources) in _BODIES.items()]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    bodies = dict(zip(_BODIES, references, strict=True))
    paths = {}
    for route in routes:
        operation: Json = {"responses": {"200": {"description": "The result."}, "default": _error(route.path)}}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
        if route.path in bodies:
            content = {"schema": bodies[route.path], "example": _BODIES[route.path][0]}
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        paths[route.path_format] = {
            method.lower(): operation for method in sorted(route.methods or ()) if method != "HEAD"
        }
    info = {"title": "plait", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}


def _body_type(path: str, sources: list[Any]) -> type:
    """Any field that is not required may be null."""
    members: dict[str, tuple[Any, ...]] = {}
    for source in sources:
        if isinstance(source, str):
            members[source] = (source, _TYPES[source] | None, msgspec.UNSET)
            continue
        for own in msgspec.structs.fields(source):
            members[own.name] = (own.name, own.type) if own.required else (own.name, own.type | None, msgspec.UNSET)
    return msgspec.defstruct(path.title().replace("/", ""), members.values(), kw_only=True)


def _error(path: str) -> Json:
    keys = ["type", "message"] if is_anthropic(path) else ["type", "message", "param", "code"]
    error = {"type": "object", "required": keys, "properties": {key: {"type": ["string", "null"]} for key in keys}}
    schema = {"type": "object", "required": ["error"], "properties": {"error": error}}
    return {"description": "An error.", "content": {"application/json": {"schema": schema}}}
