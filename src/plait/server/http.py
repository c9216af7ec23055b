"""JSON in and out."""

import json
from array import array
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from plait.protocol.errors import RequestError
from plait.text.encoding import encoding_of

Json = dict[str, Any]

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
MAX_VALUES = 5_000_000  # about as many real token ids as a body has room for
MAX_COMPOUNDS = 500_000  # strings, lists and objects, each of which costs far more than a number
DONE = b"data: [DONE]\n\n"  # closes a stream whose events have no names
_TOO_LARGE = f"The request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB; send less."
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_LEVEL_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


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


def picked(body: Json, *names: str) -> Json:
    return {name: body.get(name) for name in names}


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
        text = data.decode(encoding_of(bytes(data[:2])))
        check_extent(text.encode())
        body = json.loads(text)
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The request's body must be a JSON object.")
    return body


def check_extent(data: bytes) -> None:
    """Judged by the punctuation alone, since parsing a body of tiny lists takes ten seconds and a gigabyte."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    quotes = marks.count(b'"')
    outside = b"".join(marks.split(b'"', 2 * MAX_COMPOUNDS)[::2])
    steps = outside.translate(_LEVEL_STEPS, b",")
    if quotes + len(steps) > 2 * MAX_COMPOUNDS:
        raise RequestError(f"The request has more than {MAX_COMPOUNDS:,} strings, lists and objects; split it up.")
    if outside.count(b",") >= MAX_VALUES:
        raise RequestError(f"The request has more than {MAX_VALUES:,} values; split it up.")
    if max(accumulate(array("b", steps)), default=0) > MAX_NESTING:
        raise RequestError(f"The request's JSON is nested more than {MAX_NESTING} levels deep; flatten it.")
