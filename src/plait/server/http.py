"""JSON in and out."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from plait.protocol.errors import RequestError

Json = dict[str, Any]

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
DONE = b"data: [DONE]\n\n"  # closes a stream whose events have no names
_TOO_LARGE = f"The request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB; send less."
_TOO_DEEP = f"The request's JSON is nested more than {MAX_NESTING} levels deep; flatten it."


def encoded(body: Any) -> bytes:
    """Escaped to ASCII: some clients split a stream's lines at U+2028 and its kin."""
    with suppress(UnicodeEncodeError):
        if (data := msgspec.json.encode(body)).isascii():  # ten times as fast, where it will do
            return data
        body = json.loads(data)  # in which a client's own infinities have become nulls
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()


def framed(events: Iterable[Json]) -> bytes:
    """As server-sent events, each named by its type if it has one."""
    lines = []
    for event in events:
        if "type" in event:
            lines.append(b"event: %s\n" % event["type"].encode())
        lines.append(b"data: %s\n\n" % encoded(event))
    return b"".join(lines)


def json_response(body: Any, status: int = 200) -> Response:
    return Response(encoded(body), status, media_type="application/json")


async def read_body(request: Request) -> bytearray:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise RequestError(_TOO_LARGE)
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise RequestError(_TOO_LARGE)
    except ClientDisconnect:
        raise RequestError("The request's body ended early.") from None
    return data


def parse_body(data: bytearray) -> Json:
    """A JSON object, whatever content type the client named."""
    try:
        body = json.loads(data)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The request's body must be a JSON object.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:
        level: list[Any] = [body]
        for _ in range(MAX_NESTING):
            level = [item for holder in level for item in _items(holder) if type(item) in (list, dict)]
        if level:
            raise RequestError(_TOO_DEEP)
    return body


def _items(holder: list[Any] | Json) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder
