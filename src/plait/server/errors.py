"""Errors in the shape of the route's protocol: Anthropic's for messages, and OpenAI's for all others."""

from dataclasses import dataclass
from typing import Self

from starlette.responses import Response

from plait.protocol.errors import EngineError, RequestError
from plait.server.http import DONE, Json, framed, json_response

CODE_HEADER = "x-plait-error"  # repeats an error's code, for which Anthropic's shape has no place
QUEUE_FULL = "queue_full"  # the one 503 whose request has surely not run
_CODES = {400: ("context_length_exceeded", "maximum context length is"), 503: (QUEUE_FULL, "request queue is full")}
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error", 503: "overloaded_error"}


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


@dataclass(frozen=True)
class Fault:
    status: int
    message: str
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        if not isinstance(error, RequestError | EngineError):
            return cls(500, "The server failed on this request; its log has the cause.")
        status, message = 400 if isinstance(error, RequestError) else 503, str(error)
        code, words = _CODES[status]
        return cls(status, message, code if words in message else None)

    def as_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> Response:
        response = json_response(self._body(path), self.status)
        if self.code:
            response.headers[CODE_HEADER] = self.code
        return response

    def last_event(self, path: str) -> bytes:
        """Ends a stream of that route, for a caller that has none of its state."""
        event = self._body(path)
        if path == "/v1/responses":
            event |= {"type": "error", "code": "server_error", "message": self.message}
        return framed([event]) + (b"" if "type" in event else DONE)

    def _body(self, path: str) -> Json:
        if not is_anthropic(path):
            return self.as_openai()
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}
